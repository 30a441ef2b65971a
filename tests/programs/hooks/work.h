// A little work on managed memory, for programs that interfere with hooks and probes.
#pragma once

#include <cuda.h>

#include "../expect.h"

enum { COUNT = 100003, BYTES = COUNT * sizeof(int) };

static void say(const char *what, int number) {
    printf("%s %d\n", what, number);
    fflush(stdout);
}

static void start(void) {
    CUcontext context;
    EXPECT(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
}

// Makes one allocation of each kind and one that fails, and frees two.
static void work(int round) {
    CUdeviceptr managed, on_device, refused;
    void *pinned;
    EXPECT(!cuMemAllocManaged(&managed, BYTES, CU_MEM_ATTACH_GLOBAL));
    EXPECT(cuMemAllocManaged(&refused, 0, CU_MEM_ATTACH_GLOBAL) == CUDA_ERROR_INVALID_VALUE);
    EXPECT(!cuMemAlloc_v2(&on_device, BYTES) && !cuMemAllocHost_v2(&pinned, BYTES));
    int *a = (int *)managed;
    for (int i = 0; i < COUNT; i++) a[i] = i + round;
    EXPECT(!cuMemcpyDtoD_v2(on_device, managed, BYTES));
    EXPECT(!cuMemcpyDtoD_v2(managed, on_device + sizeof *a, BYTES - sizeof *a));
    EXPECT(!cuCtxSynchronize());
    for (int i = 0; i < COUNT - 1; i++) EXPECT(a[i] == i + round + 1);
    EXPECT(!cuMemFree_v2(managed) && !cuMemFree_v2(on_device));
}
