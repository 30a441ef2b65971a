// The host's time for a launch that does nothing, with 10,000 allocations live. Batches are short
// enough never to fill the GPU's queue, which would time the GPU instead. The figure is their fifth
// percentile: what else the machine does adds far more to a batch than the agent.

#include <algorithm>
#include <deque>
#include <vector>

#include "bench.h"

constexpr int ALLOCATIONS = 10'000, BATCHES = 1000, BATCH = 200;

__global__ void nothing(int *) {}

int main(int argc, char **argv) {
    start(argc, argv);
    std::deque<Array<int>> arrays;
    for (int made = 0; made < ALLOCATIONS; made++) arrays.emplace_back(THREADS);
    Array<int> &used = arrays[ALLOCATIONS / 2];
    used.host[0] = 41;
    used.upload();
    std::vector<double> times(BATCHES);
    for (double &time : times) {
        time = seconds([&] {
            for (int done = 0; done < BATCH; done++) nothing<<<1, 1>>>(used.device);
        });
        finish();
    }
    add_one<<<1, 1>>>(used.device);
    used.download();
    EXPECT_EQ(used.host[0], 42);
    std::sort(times.begin(), times.end());
    report({{"seconds", times[BATCHES / 20] / BATCH}});
    std::exit(0); // Freeing them one by one would only lengthen the run.
}
