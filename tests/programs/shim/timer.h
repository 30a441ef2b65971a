// What a kernel that spins needs, and its twin: a time limit, and a fence toward the host.
#pragma once

#include <time.h>

#include <cstdint>

#include "kernel.h"

#ifdef __CUDA_ARCH__
#define FLUSH_TO_HOST() __threadfence_system()
#else
#define FLUSH_TO_HOST() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#endif

class Timer {
public:
    ON_BOTH_SIDES explicit Timer(int milliseconds) : end(now() + milliseconds * 1'000'000ull) {}

    ON_BOTH_SIDES bool is_running() const { return now() < end; }

private:
    uint64_t end;

    // In nanoseconds.
    ON_BOTH_SIDES static uint64_t now() {
#ifdef __CUDA_ARCH__
        uint64_t time;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
        return time;
#elif defined(__HIP_DEVICE_COMPILE__)
        return clock64() / 2; // Cycles, at about 2 GHz.
#else
        timespec time{0, 200'000};
        nanosleep(&time, nullptr); // A twin shares its processors with the program.
        clock_gettime(CLOCK_MONOTONIC, &time);
        return time.tv_sec * 1'000'000'000ull + time.tv_nsec;
#endif
    }
};
