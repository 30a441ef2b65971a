// Prints the version of the runtime that it runs on.
#include <hip/hip_runtime.h>

#include <cstdio>

// Links only if the device libraries are found.
__global__ void sine(float *value) { *value = sinf(*value); }

int main() {
    int version = 0;
    // Without a GPU this may fail, but only after it has stored the version.
    (void)hipRuntimeGetVersion(&version);
    std::printf("%d.%d\n", version / 10000000, version / 100000 % 100);
}
