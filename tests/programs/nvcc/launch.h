// What timed CUDA programs share: a thread's element, the wait for a kernel, and a stopwatch.
#pragma once

#include <chrono>

#include "../shim/check.h"

inline __device__ size_t element() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }

inline void finish() {
    EXPECT_OK(cudaGetLastError());
    EXPECT_OK(cudaDeviceSynchronize());
}

template <class Step> double seconds(Step step) {
    auto begin = std::chrono::steady_clock::now();
    step();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - begin).count();
}
