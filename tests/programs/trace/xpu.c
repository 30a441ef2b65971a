// With -DRUNTIME, a stub of Kunlun's libxpurt.so. Without, a program that calls all of it.

#include <stdint.h>

#include "expect.h"

#ifdef RUNTIME
static int device;

int xpu_malloc(void **address, uint64_t bytes, int kind) {
    return !(*address = kind ? NULL : malloc(bytes));
}
int xpu_free(void *address) { return free(address), 0; }
int xpu_memcpy(void *dst, const void *src, uint64_t bytes, int kind) {
    return !dst || !src || !bytes || kind > 2;
}
int xpu_launch_async(void *kernel) { return !kernel; }
int xpu_wait(void *stream) { return !stream; }
int xpu_set_device(int chosen) { return device = chosen, 0; }
int xpu_current_device(int *current) { return *current = device, 0; }
int xpu_stream_create(void **stream) { return *stream = &device, 0; }
int xpu_stream_destroy(void *stream) { return stream != &device; }
#else
int xpu_malloc(void **, uint64_t, int), xpu_free(void *), xpu_launch_async(void *);
int xpu_memcpy(void *, const void *, uint64_t, int), xpu_wait(void *), xpu_set_device(int);
int xpu_current_device(int *), xpu_stream_create(void **), xpu_stream_destroy(void *);

enum { TO_HOST, TO_DEVICE, ON_DEVICE };

char scale_kernel[64] = {1};

int main(void) {
    char host[8];
    void *a, *b, *stream;
    int device;
    EXPECT(!xpu_malloc(&a, 100, 0) && !xpu_set_device(1) && !xpu_malloc(&b, 20, 0));
    EXPECT(!xpu_current_device(&device) && !xpu_stream_create(&stream));
    EXPECT(!xpu_memcpy(a, host, 1, TO_DEVICE) && !xpu_memcpy(host, a, 2, TO_HOST));
    EXPECT(!xpu_memcpy(b, a, 4, ON_DEVICE) && !xpu_launch_async(scale_kernel));
    EXPECT(!xpu_wait(stream) && !xpu_stream_destroy(stream) && !xpu_free(a));
    EXPECT(xpu_malloc(&a, 7, 1));
    EXPECT(puts("done") >= 0 && fflush(stdout) == 0);
    getchar();
}
#endif
