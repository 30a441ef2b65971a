// STREAM as a HIP user would write it, on hipMallocManaged. It is the demo's sample.

#include "stream.h"

KERNEL(copy, const double *a, double *c, size_t count) { FOR_EACH(i, count) at(c + i) = at(a + i); }

KERNEL(mul, double *b, const double *c, size_t count) {
    FOR_EACH(i, count) at(b + i) = SCALAR * at(c + i);
}

KERNEL(add, const double *a, const double *b, double *c, size_t count) {
    FOR_EACH(i, count) at(c + i) = at(a + i) + at(b + i);
}

KERNEL(triad, double *a, const double *b, const double *c, size_t count) {
    FOR_EACH(i, count) at(a + i) = at(b + i) + SCALAR * at(c + i);
}

static void *allocate(size_t bytes) {
    void *array = nullptr;
    gpu::guard_managed_memory();
    EXPECT_OK(hipMallocManaged(&array, bytes));
    return array;
}

static void release(void *array) { EXPECT_OK(hipFree(array)); }

static void run_round(Arrays arrays) {
    auto [a, b, c, count] = arrays;
    unsigned blocks = count / THREADS;
    copy<<<blocks, THREADS>>>(a, c, count);
    mul<<<blocks, THREADS>>>(b, c, count);
    add<<<blocks, THREADS>>>(a, b, c, count);
    triad<<<blocks, THREADS>>>(a, b, c, count);
}

int main(int argc, char **argv) { return stream(argc, argv, allocate, release, run_round); }
