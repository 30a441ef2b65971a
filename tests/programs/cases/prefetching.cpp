// The agent copies no more than is used, and prefetches some of that before the host touches it.

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "../inline_call.h"
#include "case.h"

// In elements.
constexpr size_t PAGE = 1024, MIB = 256 * PAGE;

// A hold through the C API, for reading and writing, until the end of its scope.
class Hold {
    void *held = nullptr;

public:
    Hold(const int *start, size_t count) {
        using Function = int (*)(const void *, size_t, unsigned, void **);
        constexpr unsigned READ_WRITE = 3;
        auto hold = Function(dlsym(RTLD_DEFAULT, "utpx_hold"));
        EXPECT_OK(hold(start, count * sizeof(int), READ_WRITE, &held));
    }
    ~Hold() { ((void (*)(void *))dlsym(RTLD_DEFAULT, "utpx_release"))(held); }
};

CASE(touching_one_value_moves_few_bytes) {
    constexpr size_t COUNT = 32 * MIB, MIDDLE = COUNT / 2;
    int *a = device_counted(COUNT);
    for (int round = 0; round < 10; round++) {
        EXPECT_EQ(a[MIDDLE], MIDDLE + 11 * round);
        a[MIDDLE] += 10;
        gpu::run(add, a + MIDDLE - N, 2 * N, 1);
    }
}

CASE(untouched_memory_moves_nothing) {
    constexpr size_t COUNT = 32 * MIB;
    int *unused = gpu::managed(COUNT), *a = gpu::managed(COUNT);
    gpu::run(add, a, COUNT, 5);
    EXPECT_EQ(seen_by_kernel(a + COUNT - 1, 1)[0], 5);
    EXPECT_OK(gpu::release(a));
    EXPECT_OK(gpu::release(unused));
}

CASE(value_read_after_every_wait_is_right_and_seldom_faults) {
    int *a = device_counted();
    for (int round = 1; round <= 100; round++) {
        gpu::run(add, a, 1, 2);
        EXPECT_EQ(a[0]--, round + 1);
    }
    EXPECT_EQ(seen_by_kernel(a, 1)[0], 100);
}

// The agent is reading ahead as the driver shuts down.
CASE(program_exits_in_the_middle_of_a_scan) {
    constexpr size_t READ = (16 << 20) / sizeof(int) + 1;
    int *a = gpu::managed(4 * READ);
    gpu::run(add, a + (READ - 1), 1, 7);
    for (size_t i = 0; i < READ; i += PAGE) EXPECT_EQ(a[i], i == READ - 1 ? 7 : 0);
}

// The block of `first` that is written after every wait lies across two blocks of `second`.
CASE(speculative_readback_ends_with_its_allocation) {
    gpu::managed(PAGE);
    int *first = gpu::managed(64 * PAGE);
    for (int round = 0; round < 80; round++) {
        gpu::run(add, first, 1, 1);
        first[16 * PAGE] = first[31 * PAGE] = round;
    }
    EXPECT_OK(gpu::release(first));
    gpu::managed(14 * PAGE);
    int *second = gpu::managed(64 * PAGE);
    gpu::run(add, second, 1, 1);
    for (int round = 0; round < 2; round++) {
        // Nothing is read back speculatively at a wait for an event, so the read faults.
        gpu::launch(nullptr, add, second, 1, 1);
        gpu::synchronize(gpu::record(nullptr));
        EXPECT_EQ(second[2 * PAGE], 0);
        gpu::run(add, second, 1, 1);
    }
    Hold hold(second + 2 * PAGE, 1);
    EXPECT_EQ(inline_call(SYS_getrandom, long(second + 2 * PAGE), 4, 0, 0, 0), 4);
}

CASE(nested_hold_keeps_its_pages_accessible) {
    constexpr size_t COUNT = 16 * MIB;
    int *a = gpu::managed(COUNT);
    int file = memfd_create("out", 0);
    for (int round = 0; round < 5; round++) {
        gpu::run(add, a, 1, 1);
        Hold outer(a, COUNT);
        std::atomic<size_t> now = 0;
        std::thread other([&] {
            for (; now < COUNT; now += 2 * MIB) {
                usleep(200);
                Hold inner(a + now + MIB, 1);
            }
        });
        for (size_t at; (at = now) < COUNT;)
            EXPECT_EQ(inline_call(SYS_pwrite64, file, long(a + at + 2 * MIB - 1), 1, 0, 0), 1);
        other.join();
    }
}
