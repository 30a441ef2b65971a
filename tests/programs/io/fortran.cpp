// Fortran's runtime library, on managed memory that a kernel has just written.

#include "../cases/case.h"

extern "C" void save_array(const int *array, int count);
extern "C" void load_array(int *array, int count);

CASE(fortran_writes_and_reads_an_array) {
    int *a = device_counted();
    save_array(a, N);
    gpu::run(add, a, N, 1);
    load_array(a, N);
    EXPECT_ON_BOTH_SIDES(a, N, i);
}
