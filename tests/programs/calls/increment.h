// A kernel for programs in C: it adds 1 to each of COUNT ints.
#pragma once

#include <twin.h>

enum { COUNT = 300000, BYTES = COUNT * sizeof(int) };

// No sanitizer sees a real kernel either.
__attribute__((no_sanitize("address", "thread"))) static void increment(struct twin_run *run) {
    int *values = run->miss(run, *(const uint64_t *)run->args, BYTES);
    for (int i = 0; i < COUNT; i++) values[i]++;
}

static const struct twin_param pointer = {0, sizeof(void *)};
static const struct twin_kernel twin = {"increment", increment, 1, &pointer};
static const struct twin_image image = {TWIN_MAGIC, 1, &twin};
