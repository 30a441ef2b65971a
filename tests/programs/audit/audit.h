// What the audit's programs for CUDA and HIP share.
#pragma once

#include "../cases/case.h"

// A value of any type on a protected page: the middle of an array that a kernel has just written.
template <class T> struct Protected {
    static constexpr size_t AT = 100'000, LEN = (sizeof(T) + sizeof(int) - 1) / sizeof(int);

    int *array = device_counted();
    T *value = reinterpret_cast<T *>(array + AT);

    // A kernel sees what the host has there, and the rest of the array is as it was.
    void expect_coherent() const {
        std::vector<int> on_host(array + AT, array + AT + LEN);
        EXPECT_ON_BOTH_SIDES(array, N, within(i, AT, LEN) ? on_host[i - AT] : int(i));
    }
};

// The array that `device_counted` made still reflects kernels' writes.
inline void expect_usable(int *array) {
    gpu::run(add, array, N, 1);
    EXPECT_ON_BOTH_SIDES(array, N, i + 1);
}
