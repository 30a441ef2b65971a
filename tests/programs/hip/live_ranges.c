// Preloaded after the agent. It keeps registered ranges as AMD's kernel driver does, until their
// addresses are unmapped, and reports each change to one: on a card that stops the GPU's queues.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_RANGES = 4096 };

static struct Range {
    uintptr_t start, end;
} ranges[MAX_RANGES];
static size_t count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

static void add(uintptr_t start, uintptr_t end) {
    if (count == MAX_RANGES) abort();
    ranges[count++] = (struct Range){start, end};
}

static void change(const char *how, uintptr_t start, size_t len) {
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < count; i++)
        if (start < ranges[i].end && ranges[i].start < start + len)
            dprintf(STDERR_FILENO, "%s changes a live range\n", how);
    pthread_mutex_unlock(&lock);
}

// The parts on either side stay registered.
static void unmapped(uintptr_t start, size_t len) {
    pthread_mutex_lock(&lock);
    for (size_t i = count; i-- > 0;) {
        struct Range old = ranges[i];
        if (old.end <= start || start + len <= old.start) continue;
        ranges[i] = ranges[--count];
        if (old.start < start) add(old.start, start);
        if (start + len < old.end) add(start + len, old.end);
    }
    pthread_mutex_unlock(&lock);
}

int hsa_amd_memory_lock_to_pool(char *start, size_t len, void *agents, int agent_count,
                                uint64_t pool, uint32_t flags, void **out) {
    pthread_mutex_lock(&lock);
    add((uintptr_t)start, (uintptr_t)start + len);
    pthread_mutex_unlock(&lock);
    puts("registered");
    return NEXT(hsa_amd_memory_lock_to_pool)(start, len, agents, agent_count, pool, flags, out);
}

void *mmap(void *start, size_t len, int protection, int flags, int fd, off_t offset) {
    if (flags & MAP_FIXED) unmapped((uintptr_t)start, len);
    return NEXT(mmap)(start, len, protection, flags, fd, offset);
}

int munmap(void *start, size_t len) {
    unmapped((uintptr_t)start, len);
    return NEXT(munmap)(start, len);
}

int mprotect(void *start, size_t len, int protection) {
    change("mprotect", (uintptr_t)start, len);
    return NEXT(mprotect)(start, len, protection);
}

// Punching a hole changes every mapping of that part of the agent's memfd.
int fallocate(int fd, int mode, off_t offset, off_t len) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4096];
    while (fgets(line, sizeof line, maps)) {
        long start, end, at, matched = 0;
        sscanf(line, "%lx-%lx %*s %lx %*s %*s /memfd:utpx (%ln", &start, &end, &at, &matched);
        long first = offset > at ? offset : at;
        long last = offset + len < at + end - start ? offset + len : at + end - start;
        if (matched && first < last) change("a hole", start + first - at, last - first);
    }
    fclose(maps);
    return NEXT(fallocate)(fd, mode, offset, len);
}
