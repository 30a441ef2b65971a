// Lets one kernel source compile for a GPU, and as a CPU twin for the simulator.
//
// A kernel loops with FOR_EACH and touches memory through at(). Each header under kernels/ is one
// module of the driver API, named after its file.
#pragma once

#include <cstddef>

#ifdef __CUDACC__

#ifdef KERNELS_ONLY
#define KERNEL(name, ...) extern "C" __global__ void name(__VA_ARGS__)
#else
#define KERNEL(name, ...) [[maybe_unused]] static __global__ void name(__VA_ARGS__)
#endif
#define DEVICE_VARIABLE static __device__
#define ON_BOTH_SIDES __host__ __device__
#define FOR_EACH(i, count)                                                                         \
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

template <class T> ON_BOTH_SIDES T &at(T *pointer) { return *pointer; }

#else

#include "twins.h"

#define KERNEL(name, ...)                                                                          \
    inline void name(__VA_ARGS__);                                                                 \
    inline const bool name##_is_registered = twins::add<name>(__FILE__, #name);                    \
    inline void name(__VA_ARGS__)
#define DEVICE_VARIABLE inline
#define ON_BOTH_SIDES
#define FOR_EACH(i, count) for (size_t i = 0; i < (count); i++)

template <class T> T &at(T *pointer) {
    return *static_cast<T *>(twin_reach(twins::running, pointer, sizeof(T)));
}

#endif
