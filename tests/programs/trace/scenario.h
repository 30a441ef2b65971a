// What the programs share that play a scenario, named by their first argument, on the simulator.
#pragma once

#include <cuda.h>
#include <string.h>
#include <twin.h>

#include "expect.h"

#define CHECK(call) EXPECT((call) == CUDA_SUCCESS)

enum { MIB = 1 << 20 };

static CUcontext context;
static CUfunction tick;
static char **arguments;

// The image of one kernel that does nothing.
static inline const struct twin_image *image_of(const char *name) {
    static struct twin_kernel kernel;
    static struct twin_image image = {TWIN_MAGIC, 1, &kernel};
    kernel.name = name;
    return &image;
}

static inline CUfunction load(const char *name, CUmodule *module) {
    CUfunction function;
    CHECK(cuModuleLoadData(module, image_of(name)));
    CHECK(cuModuleGetFunction(&function, *module, name));
    return function;
}

static inline void start(void) {
    CUmodule module;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    tick = load("_Z4tickv", &module);
}

static inline void launch(CUfunction function, int times) {
    while (times--) CHECK(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
}

static inline CUdeviceptr allocate(size_t bytes) {
    CUdeviceptr address;
    CHECK(cuMemAlloc_v2(&address, bytes));
    return address;
}

struct scenario {
    const char *name;
    void (*run)(void);
};
#define SCENARIO(name) {#name, name}

// The last of `scenarios` has no name.
static inline int play(const struct scenario *scenarios, int argc, char **argv) {
    for (; argc > 1 && scenarios->name; scenarios++) {
        if (strcmp(argv[1], scenarios->name) != 0) continue;
        arguments = argv + 2;
        scenarios->run();
        return 0;
    }
    fprintf(stderr, "usage: %s SCENARIO [ARGUMENT]\n", argv[0]);
    return 2;
}
