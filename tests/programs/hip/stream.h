// STREAM, apart from how it allocates and launches: the host fills three arrays, the GPU runs
// rounds of copy, mul, add and triad, and the host checks every element.
//
// Usage: PROGRAM [MIB]. That is the size of each array, and 1 by default.
#pragma once

#include <chrono>
#include <cmath>

#include "../shim/hip.h"
#include "../shim/kernel.h"

constexpr double SCALAR = 0.4;
constexpr unsigned THREADS = 256;
constexpr int ROUNDS = 100;

struct Arrays {
    double *a, *b, *c;
    size_t count;
};

inline void expect_all(const double *array, size_t count, double expected) {
    size_t wrong = 0;
    for (size_t i = 0; i < count; i++) wrong += !(std::abs(array[i] - expected) <= 1e-9 * expected);
    EXPECT_EQ(wrong, 0);
}

inline int stream(int argc, char **argv, void *(*allocate)(size_t), void (*release)(void *),
                  void (*round)(Arrays)) {
    size_t mib = argc == 2 ? std::strtoull(argv[1], nullptr, 10) : argc == 1;
    if (mib == 0) {
        std::fprintf(stderr, "usage: %s [MIB]\n", argv[0]);
        return 2;
    }
    size_t bytes = mib << 20, count = bytes / sizeof(double);
    auto filled = [&](double value) {
        double *array = static_cast<double *>(allocate(bytes));
        for (size_t i = 0; i < count; i++) array[i] = value;
        return array;
    };
    double a = 0.1, b = 0.2, c = 0;
    Arrays arrays{filled(a), filled(b), filled(c), count};

    auto start = std::chrono::steady_clock::now();
    for (int done = 0; done < ROUNDS; done++) {
        round(arrays);
        EXPECT_OK(hipGetLastError());
        EXPECT_OK(hipDeviceSynchronize());
        c = a;
        b = SCALAR * c;
        c = a + b;
        a = b + SCALAR * c;
    }
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;

    expect_all(arrays.a, count, a);
    expect_all(arrays.b, count, b);
    expect_all(arrays.c, count, c);
    for (double *array : {arrays.a, arrays.b, arrays.c}) release(array);
    std::printf("%d rounds on three arrays of %zu MiB: every value is right", ROUNDS, mib);
    double gigabytes = ROUNDS * (2 + 2 + 3 + 3) * bytes / 1e9;
    if (gpu::device_name() != "Simulated GPU")
        std::printf("; %.1f GB/s", gigabytes / seconds.count());
    std::puts("");
    return 0;
}
