// Every call that launches a kernel passes it managed memory, and leaves its arguments alone.

#include <hip/hip_ext.h>

#include "hip_case.h"

using gpu::BLOCK, gpu::GRID;

using Launches = Variants<hipError_t(AddArguments *)>;
#define PARAMETERS AddArguments *args

static void check_launches(const Launches &variants) {
    for (auto &variant : variants) {
        int *a = split_counted();
        AddArguments arguments{a + 1, N - 1};
        run_variant(variant, &arguments);
        EXPECT(arguments.array == a + 1 && arguments.params[0] == &arguments.array);
        EXPECT_EQ(arguments.extra[1], &arguments);
        EXPECT_EACH(a, N, i == 0 ? 0 : i + 1);
        EXPECT_OK(gpu::release(a));
    }
}

CASE(every_launch_of_a_linked_kernel_reaches_managed_data) {
    hipStream_t stream = new_stream();
    void *kernel = reinterpret_cast<void *>(add);
    auto by_macro = [&](AddArguments *args) {
        hipLaunchKernelGGL(add, GRID, BLOCK, 0, stream, args->array, args->count, args->amount);
        return hipSuccess;
    };
    auto by_extended_macro = [&](AddArguments *args) {
        hipExtLaunchKernelGGL(add, GRID, BLOCK, 0, stream, nullptr, nullptr, 0, args->array,
                              args->count, args->amount);
        return hipSuccess;
    };
    check_launches({
        VARIANT(by_macro(args)),
        VARIANT(by_extended_macro(args)),
        VARIANT(hipLaunchKernel(kernel, GRID, BLOCK, args->params, 0, stream)),
        VARIANT(hipLaunchKernel_spt(kernel, GRID, BLOCK, args->params, 0, nullptr)),
        VARIANT(hipExtLaunchKernel(kernel, GRID, BLOCK, args->params, 0, stream,
                                   nullptr, nullptr, 0)),
        VARIANT(hipLaunchCooperativeKernel(kernel, GRID, BLOCK, args->params, 0, stream)),
        VARIANT(hipLaunchCooperativeKernel_spt(kernel, GRID, BLOCK, args->params, 0, nullptr)),
    });
}

// Launches through a call that takes a list of devices.
static void check_list_of_one(hipError_t (*call)(hipLaunchParams *, int, unsigned)) {
    hipLaunchParams launch{reinterpret_cast<void *>(add), GRID, BLOCK, nullptr, 0, new_stream()};
    auto in_a_list = [&](AddArguments *args) {
        launch.args = args->params;
        return call(&launch, 1, 0);
    };
    check_launches({VARIANT(in_a_list(args))});
}

CASE(cooperative_launch_for_several_devices_reaches_managed_data) {
    check_list_of_one(hipLaunchCooperativeKernelMultiDevice);
}

CASE(extended_launch_for_several_devices_reaches_managed_data) {
    check_list_of_one(hipExtLaunchMultiKernelMultiDevice);
}

CASE(launch_by_pointer_reaches_managed_data) {
    auto by_pointer = [](AddArguments *args) {
        EXPECT_OK(hipConfigureCall(GRID, BLOCK));
        EXPECT_OK(hipSetupArgument(args, args->bytes, 0));
        return hipLaunchByPtr(reinterpret_cast<void *>(add));
    };
    check_launches({VARIANT(by_pointer(args))});
}

static void check_module_launches(hipFunction_t f) {
    constexpr unsigned ALL = GRID * BLOCK;
    hipStream_t stream = new_stream();
    Launches variants{
        VARIANT(hipModuleLaunchKernel(f, GRID, 1, 1, BLOCK, 1, 1, 0, stream,
                                      args->params, nullptr)),
        VARIANT(hipModuleLaunchKernel(f, GRID, 1, 1, BLOCK, 1, 1, 0, stream, nullptr, args->extra)),
        VARIANT(hipExtModuleLaunchKernel(f, ALL, 1, 1, BLOCK, 1, 1, 0, stream,
                                         args->params, nullptr)),
        VARIANT(hipExtModuleLaunchKernel(f, ALL, 1, 1, BLOCK, 1, 1, 0, stream,
                                         nullptr, args->extra)),
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
        VARIANT(hipHccModuleLaunchKernel(f, ALL, 1, 1, BLOCK, 1, 1, 0, stream,
                                         args->params, nullptr)),
#pragma clang diagnostic pop
    };
    // ROCm 5's headers give the extended launch a C++ name, and newer ones a C name.
    auto with_c_name = [&](AddArguments *args) {
        using Launch = decltype(hipExtModuleLaunchKernel);
        auto launch = gpu::looked_up<Launch>("hipExtModuleLaunchKernel");
        return launch(f, ALL, 1, 1, BLOCK, 1, 1, 0, stream, args->params, nullptr, {}, {}, 0);
    };
    auto cooperatively = [&](AddArguments *args) {
        auto launch = LOOKED_UP(hipModuleLaunchCooperativeKernel, hipFunction_t, int, int, int, int,
                                int, int, int, hipStream_t, void **);
        return launch(f, GRID, 1, 1, BLOCK, 1, 1, 0, stream, args->params);
    };
    add_if_newer(variants, {VARIANT(with_c_name(args)), VARIANT(cooperatively(args))});
    check_launches(variants);
}

CASE(every_launch_of_a_module_s_kernel_reaches_managed_data) {
    check_module_launches(function_in(load_module("common.hsaco"), "add"));
}

CASE(linked_kernel_launched_as_a_function_reaches_managed_data) {
    hipFunction_t function;
    auto get = LOOKED_UP(hipGetFuncBySymbol, hipFunction_t *, const void *);
    EXPECT_OK(get(&function, reinterpret_cast<const void *>(add)));
    check_module_launches(function);
}

#undef PARAMETERS

template <class Function> static Function *from_the_runtime(const char *name) {
    void *found = nullptr;
    auto get = LOOKED_UP(hipGetProcAddress, const char *, void **, int, uint64_t, void *);
    EXPECT_OK(get(name, &found, 600, 0, nullptr));
    EXPECT(found);
    return reinterpret_cast<Function *>(found);
}

CASE(functions_from_get_proc_address_serve_managed_memory) {
    auto allocate = from_the_runtime<hipError_t(int **, size_t, unsigned)>("hipMallocManaged");
    auto launch = from_the_runtime<decltype(hipLaunchKernel)>("hipLaunchKernel");
    auto copy = from_the_runtime<decltype(hipMemcpy)>("hipMemcpy");
    auto release = from_the_runtime<decltype(hipFree)>("hipFree");

    AddArguments arguments{};
    gpu::guard_managed_memory();
    EXPECT_OK(allocate(&arguments.array, BYTES, hipMemAttachGlobal));
    arguments.array[5] = 6;
    EXPECT_OK(launch(reinterpret_cast<void *>(add), GRID, BLOCK, arguments.params, 0, nullptr));
    std::vector<int> out(N);
    EXPECT_OK(copy(out.data(), arguments.array, BYTES, hipMemcpyDefault));
    EXPECT_EACH(out, N, i == 5 ? 7 : 1);
    EXPECT_OK(release(arguments.array));
}

// The calls' own codes are checked, and nothing else resets the last error between them.
CASE(last_error_holds_only_the_program_s_own_failures) {
    int *a = nullptr;
    gpu::guard_managed_memory();
    EXPECT_OK(hipMallocManaged(&a, BYTES));
    EXPECT_OK(hipPeekAtLastError());
    a[0] = 1;
    add<<<GRID, BLOCK>>>(a, N, 1);
    EXPECT_OK(hipPeekAtLastError());
    EXPECT_OK(hipDeviceSynchronize());
    EXPECT_EQ(a[0], 2);
    EXPECT_OK(hipPeekAtLastError());

    add<<<GRID, 1 << 20>>>(a, N, 1);
    EXPECT(hipPeekAtLastError() != hipSuccess);
    a[N - 1]++;
    std::printf("after a launch with too many threads: %d\n", hipGetLastError());
    EXPECT_EQ(hipMemset(a, 0, 2 * BYTES), hipErrorInvalidValue);
    EXPECT_EQ(hipGetLastError(), hipErrorInvalidValue);
    EXPECT_EACH(a, N, i == 0 || i == N - 1 ? 2 : 1);
    EXPECT_OK(hipFree(a));
    EXPECT_OK(hipGetLastError());
}
