// Cases in which the program is not linked to the driver, and loads it itself. The argument names
// one.

#define _GNU_SOURCE

#include <cuda.h>

#include "expect.h"
#include "guard.h"

static void *driver;

// Calls a function of `driver`, with the signature that the header gives it.
#define CALL(function, ...) ((__typeof__(&function))dlsym(driver, #function))(__VA_ARGS__)

static void load(int flags) {
    driver = dlopen("libcuda.so.1", RTLD_NOW | flags);
    EXPECT(driver);
}

static void use_managed_memory(void) {
    enum { COUNT = 200003 };
    char name[256];
    CUcontext context;
    CUdeviceptr managed, on_device;
    EXPECT(CALL(cuInit, 0) == CUDA_SUCCESS);
    EXPECT(CALL(cuDeviceGetName, name, sizeof name, 0) == CUDA_SUCCESS);
    require_safe_managed_memory(name);
    EXPECT(CALL(cuDevicePrimaryCtxRetain, &context, 0) == CUDA_SUCCESS);
    EXPECT(CALL(cuCtxSetCurrent, context) == CUDA_SUCCESS);
    EXPECT(CALL(cuMemAllocManaged, &managed, 4 * COUNT, CU_MEM_ATTACH_GLOBAL) == CUDA_SUCCESS);
    EXPECT(CALL(cuMemAlloc_v2, &on_device, 4 * COUNT) == CUDA_SUCCESS);

    int *a = (int *)managed;
    for (int i = 0; i < COUNT; i++) a[i] = i;
    EXPECT(CALL(cuMemcpyDtoD_v2, on_device, managed, 4 * COUNT) == CUDA_SUCCESS);
    EXPECT(CALL(cuMemcpyDtoD_v2, managed, on_device + 4, 4 * (COUNT - 1)) == CUDA_SUCCESS);
    EXPECT(CALL(cuCtxSynchronize) == CUDA_SUCCESS);
    for (int i = 0; i < COUNT - 1; i++) EXPECT(a[i] == i + 1);
}

// A wrapper around dlsym would make RTLD_NEXT count from the wrapper's library.
static void expect_next_is_libc(const char *symbol) {
    void *libc = dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD);
    for (int time = 0; time < 2; time++) EXPECT(dlsym(RTLD_NEXT, symbol) == dlsym(libc, symbol));
}

static void expect_calls_need_init_and_a_context(void) {
    CUdeviceptr on_device;
    EXPECT(CALL(cuMemAlloc_v2, &on_device, 1) == CUDA_ERROR_NOT_INITIALIZED);
    EXPECT(CALL(cuInit, 0) == CUDA_SUCCESS);
    EXPECT(CALL(cuMemAlloc_v2, &on_device, 1) == CUDA_ERROR_INVALID_CONTEXT);
}

int main(int argc, char **argv) {
    const char *name = argc == 2 ? argv[1] : "";
    EXPECT(!dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
    if (strcmp(name, "driver_is_loaded_late") == 0) {
        load(RTLD_LOCAL);
    } else if (strcmp(name, "driver_is_loaded_with_deep_binding") == 0) {
        load(RTLD_DEEPBIND);
    } else if (strcmp(name, "driver_is_loaded_closed_and_loaded_again") == 0) {
        load(RTLD_LOCAL);
        EXPECT(dlclose(driver) == 0);
        load(RTLD_GLOBAL);
    } else if (strcmp(name, "next_symbol_lookups_are_unchanged") == 0) {
        expect_next_is_libc("dlopen");
        load(RTLD_GLOBAL);
        expect_next_is_libc("dlsym");
        EXPECT(dlsym(RTLD_NEXT, "cuMemAllocManaged") == dlsym(driver, "cuMemAllocManaged"));
    } else if (strcmp(name, "driver_needs_init_and_a_context") == 0) {
        load(RTLD_LOCAL);
        expect_calls_need_init_and_a_context();
        return 0;
    } else {
        fprintf(stderr, "usage: %s CASE\n", argv[0]);
        return 2;
    }
    use_managed_memory();
    return 0;
}
