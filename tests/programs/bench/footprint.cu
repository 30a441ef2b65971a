// Host memory: of 6 GiB that kernels use, the host fills 700 MiB, and reads those and 300 more.

#include <fstream>
#include <string>

#include "bench.h"

constexpr size_t COUNT = 4 * GIB / sizeof(int);
constexpr size_t FILLED = 700 * MIB / sizeof(int), READ = 300 * MIB / sizeof(int);

static double proportional_set_size() {
    std::ifstream memory("/proc/self/smaps_rollup");
    for (std::string word; memory >> word && word != "Pss:";) {}
    double kib;
    EXPECT(memory >> kib);
    return kib * 1024;
}

int main(int argc, char **argv) {
    start(argc, argv);
    EXPECT(is_managed());
    double before = proportional_set_size();
    Array<int> array(COUNT);
    EXPECT_OK(cudaMemset(array.device + COUNT / 2, 0, READ * sizeof(int)));
    Array<int> input(COUNT / 2);
    for (size_t i = 0; i < FILLED; i++) input.host[i] = int(i % 1000);
    add_one<<<blocks(COUNT), THREADS>>>(array.device);
    add_one<<<blocks(input.count), THREADS>>>(input.device);
    finish();
    EXPECT_EACH(array.host + COUNT / 2, READ, 1);
    EXPECT_EACH(input.host, FILLED, i % 1000 + 1);
    report({{"bytes", proportional_set_size() - before}, {"touched", (FILLED + READ) * 4.0}});
}
