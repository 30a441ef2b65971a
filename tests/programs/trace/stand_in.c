// A stub driver, with what the simulator lacks: functions that call each other,
// share an address, never return, or copy in batches.

#include <setjmp.h>
#include <stddef.h>

int cuLaunchKernel(void *kernel) {
    return kernel == NULL;
}

int cuMemcpyHtoD_v2(size_t dst, size_t src, size_t bytes) {
    return !dst || !src || !bytes;
}

int cuMemcpyHtoD_v2_ptds(size_t, size_t, size_t) __attribute__((alias("cuMemcpyHtoD_v2")));

int cuMemcpyHtoDAsync_v2(size_t dst, size_t src, size_t bytes) {
    return cuMemcpyHtoD_v2(dst, src, bytes / 2) || cuMemcpyHtoD_v2(dst, src, bytes / 2);
}

int cuMemAlloc_v2(size_t *address, size_t bytes) {
    *address = 1 << 20;
    return bytes == 0;
}

int cuMemcpyBatchAsync_v2(const size_t *dsts, const size_t *srcs, const size_t *sizes) {
    return !dsts || !srcs || !sizes;
}

int cuStreamSynchronize(jmp_buf escape) {
    longjmp(escape, 1);
}
