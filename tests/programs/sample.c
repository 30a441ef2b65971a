// The demo's sample, for the simulator: STREAM's four kernels on three managed arrays, which the
// host fills before the first round and checks after the last.

#include <cuda.h>
#include <twin.h>

#include "guard.h"

enum { LENGTH = 1 << 18, ROUNDS = 100 };
static const double SCALAR = 0.4;

#define CHECK(call)                                                                                \
    do {                                                                                           \
        CUresult status = (call);                                                                  \
        if (status != CUDA_SUCCESS) {                                                              \
            fprintf(stderr, "%s failed with %d\n", #call, status);                                 \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

// Every kernel takes the three arrays, and applies `step` to each element.
#define KERNEL(name, step)                                                                         \
    static void name(struct twin_run *run) {                                                       \
        double *arrays[3];                                                                         \
        memcpy(arrays, run->args, sizeof arrays);                                                  \
        for (size_t i = 0; i < LENGTH; i++) step;                                                  \
    }
#define ELEMENT(array) (*(double *)twin_reach(run, arrays[array] + i, sizeof(double)))
#define A ELEMENT(0)
#define B ELEMENT(1)
#define C ELEMENT(2)

KERNEL(copy, C = A)
KERNEL(mul, B = SCALAR * C)
KERNEL(add, C = A + B)
KERNEL(triad, A = B + SCALAR * C)

enum { KERNELS = 4 };
static const struct twin_param params[] = {{0, 8}, {8, 8}, {16, 8}};
static const struct twin_kernel kernels[KERNELS] = {
    {"_Z4copyPdS_S_", copy, 3, params},
    {"_Z3mulPdS_S_", mul, 3, params},
    {"_Z3addPdS_S_", add, 3, params},
    {"_Z5triadPdS_S_", triad, 3, params},
};
static const struct twin_image image = {TWIN_MAGIC, KERNELS, kernels};

static void start(CUfunction functions[KERNELS]) {
    CUcontext context;
    CUmodule module;
    char name[256];
    CHECK(cuInit(0));
    CHECK(cuDeviceGetName(name, sizeof name, 0));
    require_safe_managed_memory(name);
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuModuleLoadData(&module, &image));
    for (int k = 0; k < KERNELS; k++)
        CHECK(cuModuleGetFunction(&functions[k], module, kernels[k].name));
}

static double *filled(double value) {
    CUdeviceptr address;
    CHECK(cuMemAllocManaged(&address, LENGTH * sizeof(double), CU_MEM_ATTACH_GLOBAL));
    double *array = (double *)address;
    for (size_t i = 0; i < LENGTH; i++) array[i] = value;
    return array;
}

static void check_and_free(double *array, double expected) {
    for (size_t i = 0; i < LENGTH; i++) {
        if (array[i] != expected) {
            fprintf(stderr, "element %zu is %g, not %g\n", i, array[i], expected);
            exit(1);
        }
    }
    CHECK(cuMemFree_v2((CUdeviceptr)array));
}

int main(void) {
    CUfunction functions[KERNELS];
    start(functions);
    double a = 0.1, b = 0.2, c = 0;
    double *arrays[] = {filled(a), filled(b), filled(c)};
    void *args[] = {&arrays[0], &arrays[1], &arrays[2]};
    for (int round = 0; round < ROUNDS; round++) {
        for (int k = 0; k < KERNELS; k++)
            CHECK(cuLaunchKernel(functions[k], LENGTH / 256, 1, 1, 256, 1, 1, 0, NULL, args, NULL));
        c = a;
        b = SCALAR * c;
        c = a + b;
        a = b + SCALAR * c;
    }
    CHECK(cuCtxSynchronize());
    check_and_free(arrays[0], a);
    check_and_free(arrays[1], b);
    check_and_free(arrays[2], c);
    printf("%d rounds on three arrays of %zu MiB: every value is right\n", ROUNDS,
           LENGTH * sizeof(double) >> 20);
    return 0;
}
