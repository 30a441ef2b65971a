// The life cycle of two arrays, through each of the agent's main paths. The device has 16 MiB.
//
// It checks values only with EXPECT_EACH, so any other failed check is an error from the driver.

#include "../cases/case.h"

int main() {
    constexpr size_t SMALL = 5000, LARGE = 300'000, MOST_OF_THE_DEVICE = 15 << 20;
    gpu::use_device(0);
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    int *small = host_counted(SMALL), *large = host_counted(LARGE);
    gpu::launch(stream, add, small, SMALL, 1);
    gpu::launch(stream, add, large, LARGE, 1);
    gpu::synchronize(stream);
    EXPECT_EACH(small, SMALL, i + 1);

    small[0] = 1;
    gpu::copy(large, small, SMALL * sizeof(int));
    gpu::launch(stream, add, large, LARGE, 1);
    gpu::synchronize(stream);
    EXPECT_EACH(large, SMALL, i + 2);
    EXPECT_OK(gpu::release(small));

    gpu::device<char>(MOST_OF_THE_DEVICE);
    gpu::run(add, large, LARGE, 1);
    EXPECT_EACH(large, LARGE, i + 3);
    gpu::run_on_host(stream, [](void *array) { ++*static_cast<int *>(array); }, large);
    gpu::synchronize(stream);
    EXPECT_EACH(large, 1, 4);
    EXPECT_OK(gpu::release(large));
    return 0;
}
