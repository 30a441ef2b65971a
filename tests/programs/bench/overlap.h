// For the mirror's worst cases: a second thread uses managed memory while kernels run.
#pragma once

#include <thread>

#include "bench.h"

constexpr size_t COUNT = 16 * MIB / sizeof(unsigned);
constexpr int ROUNDS = 100, KERNELS = 4;

// Reads each input once, and computes long enough that memory is not all that counts.
static __global__ void digest(const unsigned *input, unsigned long long *total) {
    unsigned value = input[element()], mixed = value;
    for (int turn = 0; turn < 1000; turn++) mixed = mixed * mixed + 2 * turn + 1;
    // Each turn flips the lowest bit, which the compiler does not know.
    if (threadIdx.x == 0 || (mixed ^ value) & 1) atomicAdd(total, value);
}

// In each round, `on_host` runs in a thread of its own while kernels digest what `input` names.
// Returns the seconds taken, and checks that element i held `value(round)` for every kernel.
template <class Input, class Value, class OnHost>
double overlap(Input input, Value value, OnHost on_host) {
    EXPECT(is_managed());
    unsigned long long *total, found, expected = 0;
    EXPECT_OK(cudaMalloc(&total, sizeof *total));
    EXPECT_OK(cudaMemset(total, 0, sizeof *total));
    double all = seconds([&] {
        for (int round = 0; round < ROUNDS; round++) {
            std::thread helper(on_host, round);
            for (int kernel = 0; kernel < KERNELS; kernel++) {
                digest<<<blocks(COUNT), THREADS>>>(input(round), total);
                finish();
                expected += 1ull * blocks(COUNT) * value(round);
            }
            helper.join();
        }
    });
    EXPECT_OK(cudaMemcpy(&found, total, sizeof found, cudaMemcpyDeviceToHost));
    EXPECT_EQ(found, expected);
    return all;
}
