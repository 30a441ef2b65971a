// Launch, wait, and read one value of a 1 MiB array, over and over.

#include "bench.h"

constexpr int WARM_UP = 500, ROUNDS = 5000;

int main(int argc, char **argv) {
    start(argc, argv);
    Array<int> array(MIB / sizeof(int));
    array.host[0] = 0;
    array.upload();
    int launches = 0;
    auto run = [&](int rounds) {
        while (rounds--) {
            add_one<<<1, 1>>>(array.device);
            array.download(1);
            EXPECT_EQ(array.host[0], ++launches);
        }
    };
    run(WARM_UP);
    report({{"seconds", seconds([&] { run(ROUNDS); }) / ROUNDS}});
}
