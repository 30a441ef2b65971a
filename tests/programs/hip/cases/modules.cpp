// Kernels come from files, memory, hipRTC and shared libraries, and each has its own layout.

#include <hip/hiprtc.h>

#include <fstream>
#include <iterator>

#include "../../kernels/pointer_first.h"
#include "../../kernels/pointer_last.h"
#include "hip_case.h"

// One is a bundle, and the other a bare code object.
static const char *module_file(bool pointer_is_first) {
    return pointer_is_first ? "pointer_first.hsaco" : "pointer_last.elf";
}

static std::vector<char> module_image(bool pointer_is_first) {
    std::ifstream file(module_file(pointer_is_first), std::ios::binary);
    return std::vector<char>(std::istreambuf_iterator<char>(file), {});
}

// Has a kernel `put` store 42, by the layout of pointer_first.h or of pointer_last.h.
static void expect_put(hipFunction_t put, bool pointer_is_first, int *a) {
    int *place = a + 9, product = 42, value = 6, factor = 7;
    void *first[] = {&place, &product}, *last[] = {&value, &factor, &place};
    *place = 0;
    EXPECT_OK(hipModuleLaunchKernel(put, 1, 1, 1, 1, 1, 1, 0, nullptr,
                                    pointer_is_first ? first : last, nullptr));
    gpu::synchronize();
    EXPECT_EQ(*place, 42);
}

static hipModule_t expect_put(hipModule_t module, bool pointer_is_first, int *a) {
    expect_put(function_in(module, "put"), pointer_is_first, a);
    return module;
}

CASE(each_hip_module_s_kernel_has_its_own_layout) {
    int *a = host_counted();
    auto run = [&](bool first) {
        return expect_put(load_module(module_file(first)), first, a);
    };
    // Both at once, then each on the handles that the other has just freed.
    for (hipModule_t module : {run(true), run(false)}) EXPECT_OK(hipModuleUnload(module));
    for (bool first : {true, false, true}) EXPECT_OK(hipModuleUnload(run(first)));
}

CASE(modules_from_memory_reach_managed_data) {
    int *a = host_counted();
    for (bool first : {true, false}) {
        std::vector<char> image = module_image(first);
        hipModule_t plain, with_options;
        EXPECT_OK(hipModuleLoadData(&plain, image.data()));
        EXPECT_OK(hipModuleLoadDataEx(&with_options, image.data(), 0, nullptr, nullptr));
        for (hipModule_t module : {plain, with_options})
            EXPECT_OK(hipModuleUnload(expect_put(module, first, a)));
    }
}

CASE(module_from_hiprtc_reaches_managed_data) {
    const char *source = R"(extern "C" __global__ void put(int value, int factor, int *place) {
        *place = value * factor;
    })";
    hiprtcProgram program;
    size_t size = 0;
    EXPECT_OK(hiprtcCreateProgram(&program, source, "put.hip", 0, nullptr, nullptr));
    EXPECT_OK(hiprtcCompileProgram(program, 0, nullptr));
    EXPECT_OK(hiprtcGetCodeSize(program, &size));
    std::vector<char> image(size);
    EXPECT_OK(hiprtcGetCode(program, image.data()));
    hipModule_t module;
    EXPECT_OK(hipModuleLoadData(&module, image.data()));
    expect_put(module, false, host_counted());
}

// The libraries' kernels have one name, and tend to get one address in turn.
CASE(library_with_kernels_is_loaded_unloaded_and_replaced) {
    // ROCm 6 deadlocks if its callback thread first runs during dlclose: that thread needs the
    // loader's lock, and the library's destructor waits for it. Destroying a busy stream starts it.
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    gpu::launch(stream, count_up, gpu::device(N), N);
    gpu::record(stream);
    gpu::destroy(stream);

    int *a = host_counted();
    auto run = [&](const std::string &name) {
        void *library = dlopen(("./" + name + ".so").c_str(), RTLD_NOW);
        EXPECT(library);
        a[9] = 0;
        reinterpret_cast<void (*)(int *)>(dlsym(library, name.c_str()))(a + 9);
        EXPECT_EQ(a[9], 42);
        return library;
    };
    for (const char *name : {"put_first", "put_last", "put_first"}) {
        EXPECT_OK(dlclose(run(name)));
        EXPECT(!dlopen(("./" + std::string(name) + ".so").c_str(), RTLD_NOW | RTLD_NOLOAD));
    }
    for (void *library : {run("put_last"), run("put_first")}) EXPECT_OK(dlclose(library));
    gpu::run(add, a, N, 1);
    EXPECT_EACH(a, N, i == 9 ? 43 : i + 1);
}
