// Standard C++, for ROCm 7's --hipstdpar: a triad on three large vectors, whose factors are in a
// small one. Prints the sum.

#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <execution>
#include <numeric>
#include <vector>

#include "../sim/twin.h"

constexpr size_t COUNT = 1 << 18, FACTORS = 4;
constexpr int ROUNDS = 10;
constexpr uint64_t TAG = 0x7472'6961'6421'2121;

struct Triad {
    uint64_t tag;
    double *a;
    const double *b, *c, *factors;

    template <class Reach> void update(size_t i, Reach at) const {
        *at(a + i) += *at(b + i) + *at(factors + i % FACTORS) * *at(c + i);
    }
    void operator()(double &element) const {
        update(&element - a, [](auto *pointer) { return pointer; });
    }
};

// The kernel is rocThrust's own, so its twin finds the functor among the arguments by its tag.
static void twin(twin_run *run) {
    const unsigned char *place = run->args;
    while (std::memcmp(place, &TAG, sizeof TAG)) place += sizeof TAG;
    Triad triad;
    std::memcpy(&triad, place, sizeof triad);
    auto at = [run](const double *it) { return static_cast<double *>(twin_reach(run, it, 8)); };
    for (size_t i = 0; i < COUNT; i++) triad.update(i, at);
}

int main() {
    static const twin_kernel kernel{TWIN_ANY_KERNEL, twin, 0, nullptr};
    static const twin_image image{TWIN_MAGIC, 1, &kernel};
    if (void *offer = dlsym(RTLD_DEFAULT, "gpu_sim_offer_twins"))
        reinterpret_cast<void (*)(const twin_image *)>(offer)(&image);

    std::vector<double> a(COUNT), b(COUNT, 1), c(COUNT, 2), factors{1, 2, 3, 4};
    Triad triad{TAG, a.data(), b.data(), c.data(), factors.data()};
    for (int round = 0; round < ROUNDS; round++) {
        std::for_each(std::execution::par_unseq, a.begin(), a.end(), triad);
        factors[0] += 1;
    }
    std::printf("%.0f\n", std::accumulate(a.begin(), a.end(), 0.0));
}
