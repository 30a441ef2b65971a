// The host changes one value in 1 GiB between launches. The agent's counters tell what that moves.

#include "bench.h"

constexpr size_t COUNT = GIB / sizeof(int);
constexpr int ROUNDS = 200;

int main(int argc, char **argv) {
    start(argc, argv);
    EXPECT(is_managed());
    Array<int> array(COUNT);
    EXPECT_OK(cudaMemset(array.device, 0, GIB));
    // A stride of over 4 MiB that is no multiple of a block.
    auto place = [](int round) { return round * size_t(1'234'567); };
    for (int round = 0; round < ROUNDS; round++) {
        add_one<<<blocks(COUNT), THREADS>>>(array.device);
        finish();
        EXPECT_EQ(array.host[place(round)], round + 1);
        array.host[place(round)] = -round;
    }
    add_one<<<blocks(COUNT), THREADS>>>(array.device);
    finish();
    EXPECT_EQ(array.host[place(ROUNDS / 2)], 0);
    report({{"touches", ROUNDS}});
}
