// A host function and a kernel in another stream use one block at the same time.

#include <atomic>
#include <thread>

#include "../case.h"

namespace {

struct Counting {
    volatile int *counter;
    std::atomic<int> rounds = 0;
    std::atomic<bool> stop = false;

    void wait_for_a_round() const {
        for (int before = rounds; rounds < before + 2;) std::this_thread::yield();
    }
};

void count_until_stopped(void *data) {
    auto &counting = *static_cast<Counting *>(data);
    for (; !counting.stop; counting.rounds++) {
        *counting.counter = *counting.counter + 1;
        std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
}

} // namespace

CASE(running_host_function_and_kernel_share_a_block) {
    int *a = device_counted(), *on_device = gpu::device(1), copied;
    gpu::Stream stream = gpu::create_stream(gpu::Blocking::No);
    // CUDA's host functions get shadow copies only where a graph may hold device addresses.
    gpu::begin_capture(stream);
    gpu::end_capture(stream, 0);
    Counting counting{a};
    gpu::run_on_host(stream, count_until_stopped, &counting);
    counting.wait_for_a_round();

    for (int round = 1; round <= 20; round++) {
        gpu::launch(nullptr, add, a + 1, size_t(100), 1);
        counting.wait_for_a_round();
        // This copy uses no managed memory, but still proves that the kernel has finished.
        gpu::copy(&copied, on_device, sizeof copied);
        counting.wait_for_a_round();
        EXPECT_EQ(a[1], 1 + round);
    }
    counting.stop = true;
    gpu::synchronize(stream);
    EXPECT_EQ(a[0], counting.rounds.load());
    EXPECT_EACH(a + 1, 200, i < 100 ? i + 21 : i + 1);
}
