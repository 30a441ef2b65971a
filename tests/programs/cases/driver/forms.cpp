// Managed memory in calls that `gpu.h` lacks, or that only the driver API allows.

#include "../../kernels/pointer_first.h"
#include "../../kernels/pointer_last.h"
#include "../../shim/driver.h"
#include "../case.h"

using gpu::address;

template <class T> static T attribute(CUpointer_attribute which, const void *pointer) {
    T value{};
    EXPECT_OK(cuPointerGetAttribute(&value, which, address(pointer)));
    return value;
}

CASE(single_attributes_and_ranges_keep_the_offset) {
    for (int *a : {host_counted(), device_counted()}) {
        EXPECT(attribute<unsigned>(CU_POINTER_ATTRIBUTE_IS_MANAGED, a + 5));
        EXPECT_EQ(attribute<int *>(CU_POINTER_ATTRIBUTE_HOST_POINTER, a + 5), a + 5);
        EXPECT_EQ(attribute<int *>(CU_POINTER_ATTRIBUTE_DEVICE_POINTER, a + 5), a + 5);
        EXPECT_EQ(attribute<int *>(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, a + 5), a);
        EXPECT_EQ(attribute<size_t>(CU_POINTER_ATTRIBUTE_RANGE_SIZE, a + 5), BYTES);
        CUdeviceptr start;
        size_t size;
        EXPECT_OK(cuMemGetAddressRange_v2(&start, &size, address(a + 5)));
        EXPECT(start == address(a) && size == BYTES);
        EXPECT_EQ(a[5], 5);
    }
    EXPECT(!attribute<unsigned>(CU_POINTER_ATTRIBUTE_IS_MANAGED, gpu::device(N) + 5));
}

// Loads a module, runs its kernel `put`, and returns the module.
static CUmodule run_put(const char *module_name, std::vector<void *> params) {
    CUmodule module;
    CUfunction put;
    EXPECT_OK(cuModuleLoadData(&module, gpu::image(module_name)));
    EXPECT_OK(cuModuleGetFunction(&put, module, "put"));
    EXPECT_OK(cuLaunchKernel(put, 1, 1, 1, 1, 1, 1, 0, nullptr, params.data(), nullptr));
    gpu::synchronize();
    return module;
}

CASE(each_module_s_kernel_has_its_own_layout) {
    int *a = host_counted(), value = 6, factor = 7;
    auto run = [&](bool pointer_first) {
        CUmodule module = pointer_first ? run_put("pointer_first", {&a, &value})
                                        : run_put("pointer_last", {&value, &factor, &a});
        EXPECT_EQ(a[0], pointer_first ? 6 : 42);
        return module;
    };
    // Both at once, then each on the handles that the other has just freed.
    for (CUmodule module : {run(true), run(false)}) EXPECT_OK(cuModuleUnload(module));
    for (bool pointer_first : {true, false, true}) EXPECT_OK(cuModuleUnload(run(pointer_first)));
}

template <class Function> static Function *per_thread(const char *name) {
    void *found = nullptr;
    auto flags = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    EXPECT_OK(cuGetProcAddress_v2(name, &found, 12000, flags, nullptr));
    EXPECT(found);
    return reinterpret_cast<Function *>(found);
}

CASE(per_thread_variants_mean_the_thread_s_own_stream) {
    auto launch = per_thread<decltype(cuLaunchKernel)>("cuLaunchKernel");
    auto set = per_thread<decltype(cuMemsetD32_v2)>("cuMemsetD32");
    auto copy = per_thread<decltype(cuMemcpyAsync)>("cuMemcpyAsync");
    EXPECT(launch != cuLaunchKernel);
    CUmodule module;
    CUfunction function;
    EXPECT_OK(cuModuleLoadData(&module, gpu::image("common")));
    EXPECT_OK(cuModuleGetFunction(&function, module, "add"));

    int *a = host_counted(), *b = gpu::managed(N), amount = 1;
    size_t count = N;
    void *params[] = {&a, &count, &amount};
    EXPECT_OK(set(address(a), 70'000, 10));
    EXPECT_OK(launch(function, gpu::GRID, 1, 1, gpu::BLOCK, 1, 1, 0, nullptr, params, nullptr));
    EXPECT_OK(copy(address(b), address(a), BYTES, nullptr));
    gpu::synchronize(gpu::per_thread_stream());
    EXPECT_EACH(b, N, i < 10 ? 70'001 : i + 1);
}

CASE(stream_callback_runs_between_two_kernels) {
    auto double_each = [](CUstream, CUresult status, void *array) {
        EXPECT_OK(status);
        for (size_t i = 0; i < N; i++) static_cast<int *>(array)[i] *= 2;
    };
    int *a = host_counted();
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    gpu::launch(stream, add, a, N, 1);
    EXPECT_OK(cuStreamAddCallback(reinterpret_cast<CUstream>(stream), double_each, a, 0));
    gpu::launch(stream, add, a, N, 3);
    gpu::synchronize(stream);
    EXPECT_EACH(a, N, 2 * i + 5);
}

CASE(launch_goes_into_another_device_s_stream) {
    gpu::use_device(1);
    gpu::Stream elsewhere = gpu::create_stream(Blocking::No);
    gpu::use_device(0);
    int *a = device_counted();
    gpu::launch(elsewhere, add, a, N, 1);
    gpu::synchronize(elsewhere);
    EXPECT_ON_BOTH_SIDES(a, N, i + 1);
}
