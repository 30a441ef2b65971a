// What the agent fetches before the host asks for it.

#include "case.h"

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
    constexpr size_t PAGE = 1024, READ = (16 << 20) / sizeof(int) + 1;
    int *a = gpu::managed(4 * READ);
    gpu::run(add, a + (READ - 1), 1, 7);
    for (size_t i = 0; i < READ; i += PAGE) EXPECT_EQ(a[i], i == READ - 1 ? 7 : 0);
}
