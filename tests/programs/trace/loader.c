// Loads the stub driver from the path in its argument, and calls it at once.

#include <dlfcn.h>
#include <setjmp.h>
#include <stddef.h>
#include <stdio.h>

enum { BATCH = 1300 };

static void *driver;

static int call(const char *name, size_t a, size_t b, size_t c, size_t d) {
    return ((int (*)(size_t, size_t, size_t, size_t))dlsym(driver, name))(a, b, c, d);
}

// Calls from further down the stack than `main` does.
static __attribute__((noinline)) int launch_from_below(const char *const *kernel) {
    volatile char filler[512];
    for (size_t i = 0; i < sizeof filler; i++) filler[i] = 1;
    return call("cuLaunchKernel", (size_t)kernel, 0, 0, 0) + filler[0] - 1;
}

int main(int argc, char **argv) {
    static size_t device, dsts[BATCH], srcs[BATCH], sizes[BATCH];
    static char name[] = "_Z6unseenv";
    static jmp_buf escape;
    // A handle that came from no lookup.
    const char *const kernel[] = {NULL, name};

    if (argc != 2 || !(driver = dlopen(argv[1], RTLD_NOW))) {
        fprintf(stderr, "usage: %s LIBRARY\n", argv[0]);
        return 2;
    }
    if (call("cuMemAlloc_v2", (size_t)&device, 4096, 0, 0)) return 1;
    if (call("cuMemcpyHtoD_v2", device, 1, 7, 0)) return 1;
    if (call("cuMemcpyHtoDAsync_v2", device, 1, 1000, 0)) return 1;
    for (size_t i = 0; i < BATCH; i++) dsts[i] = 1, srcs[i] = device + i, sizes[i] = i;
    if (call("cuMemcpyBatchAsync_v2", (size_t)dsts, (size_t)srcs, (size_t)sizes, BATCH)) return 1;
    if (!setjmp(escape)) call("cuStreamSynchronize", (size_t)escape, 0, 0, 0);
    return launch_from_below(kernel);
}
