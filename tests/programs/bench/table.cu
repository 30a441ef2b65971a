// A host thread looks values up all over a table while kernels read the same table.

#include <algorithm>

#include "overlap.h"

constexpr unsigned VALUE = 7, LOOKUPS = 200'000;

int main(int argc, char **argv) {
    start(argc, argv);
    Array<unsigned> table(COUNT);
    std::fill_n(table.host, COUNT, VALUE);
    auto look_up = [&](int round) {
        size_t sum = 0;
        for (size_t i = 0; i < LOOKUPS; i++) sum += table.host[(i + round) * 2'654'435'761 % COUNT];
        EXPECT_EQ(sum, LOOKUPS * VALUE);
    };
    auto input = [&](int) { return table.host; };
    report({{"seconds", overlap(input, [](int) { return VALUE; }, look_up)}});
}
