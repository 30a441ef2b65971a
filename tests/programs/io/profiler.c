// A preload like a profiler's: it counts allocations and writes, and passes each on.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

void *__libc_malloc(size_t size);

static atomic_long allocations, writes;

void *malloc(size_t size) {
    allocations++;
    return __libc_malloc(size);
}

ssize_t write(int fd, const void *bytes, size_t count) {
    writes++;
    return ((__typeof__(write) *)dlsym(RTLD_NEXT, "write"))(fd, bytes, count);
}

__attribute__((destructor)) static void report(void) {
    if (allocations && writes) fputs("the profiler saw allocations and writes\n", stderr);
}
