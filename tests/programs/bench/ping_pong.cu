// A kernel and the host each add one to every element of 256 MiB, in turn, 20 times.

#include "bench.h"

constexpr size_t COUNT = 256 * MIB / sizeof(double);
constexpr int ROUNDS = 20;

int main(int argc, char **argv) {
    start(argc, argv);
    Array<double> array(COUNT);
    double *values = array.host, on_host = 0;
    for (size_t i = 0; i < COUNT; i++) values[i] = double(i);
    auto round = [&] {
        array.upload();
        add_one<<<blocks(COUNT), THREADS>>>(array.device);
        array.download();
        on_host += seconds([&] {
            for (size_t i = 0; i < COUNT; i++) values[i] += 1;
        });
    };
    double all = seconds([&] {
        for (int done = 0; done < ROUNDS; done++) round();
    });
    EXPECT_EACH(values, COUNT, i + 2 * ROUNDS);
    report({{"seconds", all}, {"host_s", on_host}});
}
