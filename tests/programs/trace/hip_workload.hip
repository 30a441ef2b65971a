// HIP calls whose totals the tracer's tests know. The first argument picks a part.

#include <hip/hip_ext.h>

#include <fstream>
#include <iterator>
#include <vector>

#include "../kernels/pointer_first.h"
#include "../shim/hip.h"

KERNEL(bump, int *place) { FOR_EACH(i, 1) at(place) += 1; }

static void launch(int times, int *place) {
    for (int i = 0; i < times; i++) bump<<<1, 1>>>(place);
    EXPECT_OK(hipDeviceSynchronize());
}

static int *on_device(size_t bytes) {
    void *memory;
    EXPECT_OK(hipMalloc(&memory, bytes));
    return static_cast<int *>(memory);
}

// Each copy has a size of its own, so that a total tells which were counted.
static void memory() {
    static char host[8192];
    int *a = on_device(8192), *b = on_device(8192);
    EXPECT_OK(hipMemcpy(a, host, 1, hipMemcpyHostToDevice));
    EXPECT_OK(hipMemcpy(host, a, 2, hipMemcpyDefault));
    EXPECT_OK(hipMemcpyPeer(b, 0, a, 0, 4));
    EXPECT_OK(hipMemcpy2D(host, 64, a, 128, 8, 3, hipMemcpyDeviceToHost));
    EXPECT_OK(hipMemset(a, 0, 100));

    hipPitchedPtr volume;
    EXPECT_OK(hipMalloc3D(&volume, make_hipExtent(100, 5, 3)));
    EXPECT_OK(hipMemset3D(volume, 0, make_hipExtent(volume.pitch, 5, 3)));
    printf("%zu\n", volume.pitch);

    void *vast;
    EXPECT(hipMalloc(&vast, size_t{1} << 50) == hipErrorOutOfMemory);
    EXPECT_OK(hipFree(a));
    EXPECT_OK(hipDeviceReset());
}

static void launch_by_pointer(int *place) {
    EXPECT_OK(hipConfigureCall(1, 1, 0, nullptr));
    EXPECT_OK(hipSetupArgument(&place, sizeof place, 0));
    EXPECT_OK(hipLaunchByPtr(reinterpret_cast<const void *>(bump)));
}

// Unloads a module and a library between launches of a kernel that belongs to neither.
static void kernels(const char *module_file, const char *library_file) {
    int *place = on_device(4), value = 42;
    void *arguments[] = {&place, &value};
    launch(3, place);

    hipModule_t module;
    hipFunction_t put;
    EXPECT_OK(hipModuleLoad(&module, module_file));
    EXPECT_OK(hipModuleGetFunction(&put, module, "put"));
    EXPECT_OK(hipModuleLaunchKernel(put, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));

    void *library = dlopen(library_file, RTLD_NOW);
    EXPECT(library);
    reinterpret_cast<void (*)(int *)>(dlsym(library, "put_first"))(place);
    // ROCm 6 deadlocks if its callback thread first runs during dlclose, under the loader's lock.
    if (gpu::runtime_version() >= 6) {
        auto nothing = [](hipStream_t, hipError_t, void *) {};
        EXPECT_OK(hipStreamAddCallback(nullptr, nothing, nullptr, 0));
    }
    EXPECT_OK(hipDeviceSynchronize());
    EXPECT_OK(dlclose(library));

    EXPECT_OK(hipExtModuleLaunchKernel(put, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
    launch(3, place);
    EXPECT_OK(hipModuleUnload(module));
    launch_by_pointer(place);
    launch(3, place);

    if (gpu::runtime_version() < 6) return;
    hipFunction_t alias;
    auto symbol = reinterpret_cast<const void *>(bump);
    EXPECT_OK(LOOKED_UP(hipGetFuncBySymbol, hipFunction_t *, const void *)(&alias, symbol));
    EXPECT_OK(hipModuleLaunchKernel(alias, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
    EXPECT_OK(hipDeviceSynchronize());
}

// A `dim3` by value, an argument for each dimension, and a grid in threads.
static void shapes(const char *module_file) {
    int *place = on_device(4), value = 42;
    void *arguments[] = {&place, &value};
    hipModule_t module;
    hipFunction_t put;
    EXPECT_OK(hipModuleLoad(&module, module_file));
    EXPECT_OK(hipModuleGetFunction(&put, module, "put"));
    bump<<<dim3(7, 3, 2), dim3(64, 2, 1), 48>>>(place);
    EXPECT_OK(hipModuleLaunchKernel(put, 7, 3, 2, 64, 2, 1, 48, nullptr, arguments, nullptr));
    EXPECT_OK(hipExtModuleLaunchKernel(put, 7 * 64, 3 * 2, 2, 64, 2, 1, 48, {}, arguments, {}));
    EXPECT_OK(hipDeviceSynchronize());
}

// Registers as many long names as a big library does, and `put` last. No symbol names its handle.
static void crowd(const char *module_file) {
    std::ifstream file(module_file, std::ios::binary);
    static std::vector<char> image(std::istreambuf_iterator<char>(file), {});
    static const struct {
        unsigned magic, version;
        const void *image, *unused;
    } wrapper = {0x48495046, 1, image.data(), nullptr};
    void *unit = gpu::looked_up<void *(const void *)>("__hipRegisterFatBinary")(&wrapper);
    using Register = void(void *, void *, const char *, const char *, int, void *, void *, void *,
                          void *, int *);
    auto enrol = gpu::looked_up<Register>("__hipRegisterFunction");

    static std::vector<long> handles(20'000);
    for (long &handle : handles) {
        std::string name = &handle == &handles.back() ? "put" : std::string(700, 'k');
        enrol(unit, &handle, name.c_str(), name.c_str(), -1, {}, {}, {}, {}, {});
    }
    int *place = on_device(4), value = 42;
    void *arguments[] = {&place, &value};
    EXPECT_OK(hipLaunchKernel(&handles.back(), 1, 1, arguments, 0, nullptr));
    EXPECT_OK(hipDeviceSynchronize());
}

static void managed() {
    int *place;
    gpu::guard_managed_memory();
    EXPECT_OK(hipMallocManaged(&place, 1 << 20));
    *place = 1;
    launch(10, place);
    EXPECT_EQ(*place, 11);
    EXPECT_OK(hipFree(place));
}

// Launches as many times as each line of the input says.
static void serve() {
    int *place = on_device(4);
    setvbuf(stdout, nullptr, _IOLBF, 0);
    puts("ready");
    for (int times; scanf("%d", &times) == 1;) {
        launch(times, place);
        printf("made %d\n", times);
    }
}

int main(int argc, char **argv) {
    std::string part = argc > 1 ? argv[1] : "";
    if (part == "memory") memory();
    else if (part == "kernels") kernels(argv[2], argv[3]);
    else if (part == "shapes") shapes(argv[2]);
    else if (part == "crowd") crowd(argv[2]);
    else if (part == "managed") managed();
    else if (part == "serve") serve();
    else EXPECT(part == "idle");
}
