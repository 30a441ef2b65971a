// A host thread fills the next batch while kernels work on this one.

#include <algorithm>

#include "overlap.h"

int main(int argc, char **argv) {
    start(argc, argv);
    Array<unsigned> even(COUNT), odd(COUNT);
    auto batch = [&](int round) { return round % 2 ? odd.host : even.host; };
    auto value = [](int round) { return unsigned(round + 1); };
    auto fill_next = [&](int round) { std::fill_n(batch(round + 1), COUNT, value(round + 1)); };
    fill_next(-1);
    report({{"seconds", overlap(batch, value, fill_next)}});
}
