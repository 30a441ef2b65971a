// Lets one kernel source compile for a GPU, and as a CPU twin for the simulator.
//
// A kernel loops with FOR_EACH, touches memory through at(), and names a DEVICE_VARIABLE through
// ON_DEVICE. Each header under kernels/ can be built as a module, named after its file.
#pragma once

#include <cstddef>

#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif

#ifdef __HIP__
// The simulator finds only the variables that a code object exports.
#define DEVICE_VARIABLE __device__
#define ON_BOTH_SIDES __host__ __device__
#elif defined(__CUDACC__)
#define DEVICE_VARIABLE static __device__
#define ON_BOTH_SIDES __host__ __device__
#else
#define DEVICE_VARIABLE inline
#define ON_BOTH_SIDES
#endif

#if defined(__CUDACC__) || defined(__HIP_DEVICE_COMPILE__)

#ifdef KERNELS_ONLY
#define KERNEL(name, ...) extern "C" __global__ void name(__VA_ARGS__)
#else
#define KERNEL(name, ...) [[maybe_unused]] static __global__ void name(__VA_ARGS__)
#endif
#define FOR_EACH(i, count)                                                                         \
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)
#define ON_DEVICE(variable) variable
#define MANAGED_ON_DEVICE(variable) variable
#define ADD_ATOMICALLY atomicAdd_system

template <class T> ON_BOTH_SIDES T &at(T *pointer) { return *pointer; }

#else

#include "twins.h"

#define FOR_EACH(i, count) for (size_t i = 0; i < (count); i++)
// As on a GPU without native host atomics, it is atomic only among kernels.
#define ADD_ATOMICALLY(pointer, amount)                                                            \
    (*static_cast<volatile unsigned *>(pointer) = *(pointer) + (amount))

template <class T> T &at(T *pointer) {
    return *static_cast<T *>(twin_reach(twins::running, pointer, sizeof(T)));
}

#ifdef __HIP__

// The compiler's pass for the host needs no kernel's body, so there the body becomes the twin.
#define KERNEL(name, ...)                                                                          \
    _Pragma("clang diagnostic push") _Pragma("clang diagnostic ignored \"-Wunused-parameter\"")    \
    static __global__ void name(__VA_ARGS__) {}                                                    \
    _Pragma("clang diagnostic pop")                                                                \
    static void name##_twin(__VA_ARGS__);                                                          \
    static const twins::Offer<name##_twin> name##_offer(DEVICE_SYMBOL(name), #name);               \
    static void name##_twin(__VA_ARGS__)
#define DEVICE_SYMBOL __builtin_get_device_side_mangled_name
#define DEVICE_ADDRESS(name) twins::running->variable(twins::running, DEVICE_SYMBOL(name))
#define ON_DEVICE(name) at(static_cast<decltype(name) *>(DEVICE_ADDRESS(name)))
// The symbol of a __managed__ variable holds the variable's address.
#define MANAGED_ON_DEVICE(name) at(at(static_cast<decltype(name) **>(DEVICE_ADDRESS(name))))

#else

#define KERNEL(name, ...)                                                                          \
    inline void name(__VA_ARGS__);                                                                 \
    inline const bool name##_is_registered = twins::add<name>(__FILE__, #name);                    \
    inline void name(__VA_ARGS__)
#define ON_DEVICE(variable) variable

#endif
#endif
