// The host sums 1 GiB in order, after a kernel has changed it. Only the loop is timed, so the
// baseline reads plain memory that its copy has already filled.

#include "bench.h"

constexpr size_t COUNT = GIB / sizeof(double);
constexpr int ROUNDS = 2;

int main(int argc, char **argv) {
    start(argc, argv);
    Array<double> array(COUNT);
    double *values = array.host, reading = 0;
    for (size_t i = 0; i < COUNT; i++) values[i] = double(i % 2);
    array.upload();
    for (int round = 1; round <= ROUNDS; round++) {
        add_one<<<blocks(COUNT), THREADS>>>(array.device);
        array.download();
        reading += seconds([&] {
            double sum = 0;
            for (size_t i = 0; i < COUNT; i++) sum += values[i];
            EXPECT_EQ(sum, COUNT / 2 + COUNT * round);
        });
    }
    report({{"seconds", reading / ROUNDS}});
}
