// Does one phase of work for each line on stdin, so that probes can attach or detach in between.
//
// A phase is exactly one managed allocation, ten launches, one wait and one free.

#include "cases/case.h"

int main() {
    gpu::use_device(0);
    char line[64];
    for (int phase = 1; std::fgets(line, sizeof line, stdin); phase++) {
        int *a = host_counted();
        for (int launch = 0; launch < 10; launch++) gpu::launch(nullptr, add, a, N, phase);
        gpu::synchronize();
        EXPECT_EACH(a, N, i + 10 * phase);
        EXPECT_OK(gpu::release(a));
        std::printf("phase %d is right\n", phase);
        std::fflush(stdout);
    }
    return 0;
}
