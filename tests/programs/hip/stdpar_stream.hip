// STREAM in the style of C++ stdpar: the arrays come from malloc, and kernels run lambdas.

#include "stdpar.h"
#include "stream.h"

ON_BOTH_SIDES auto copying(const double *a, double *c) {
    return [=](size_t i) { at(c + i) = at(a + i); };
}

ON_BOTH_SIDES auto scaling(double *b, const double *c, double scalar) {
    return [=](size_t i) { at(b + i) = scalar * at(c + i); };
}

ON_BOTH_SIDES auto combining(double *sum, const double *x, const double *y, double scalar) {
    return [=](size_t i) { at(sum + i) = at(x + i) + scalar * at(y + i); };
}

#define FOR_EACH_KERNEL(name, ...)                                                                 \
    KERNEL(name, decltype(__VA_ARGS__) lambda, size_t count) { FOR_EACH(i, count) lambda(i); }

FOR_EACH_KERNEL(copy, copying({}, {}))
FOR_EACH_KERNEL(scale, scaling({}, {}, {}))
FOR_EACH_KERNEL(combine, combining({}, {}, {}, {}))

static void run_round(Arrays arrays) {
    auto [a, b, c, count] = arrays;
    unsigned blocks = count / THREADS;
    copy<<<blocks, THREADS>>>(copying(a, c), count);
    scale<<<blocks, THREADS>>>(scaling(b, c, SCALAR), count);
    combine<<<blocks, THREADS>>>(combining(c, a, b, 1), count);
    combine<<<blocks, THREADS>>>(combining(a, b, c, SCALAR), count);
}

int main(int argc, char **argv) {
    return stream(argc, argv, stdpar::malloc, stdpar::free, run_round);
}
