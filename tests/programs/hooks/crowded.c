// Leaves no page free within a 32-bit jump of the driver, from before the driver's first
// instruction on. Then it works once for each line of input.
//
// With LIBRARY it is the library that does so, and otherwise the program that loads that library.

#define _GNU_SOURCE

#include <dlfcn.h>
#include <stdint.h>
#include <sys/mman.h>

#include "../expect.h"

static const uintptr_t REACH = 0x88000000;

static void reserve(uintptr_t at, size_t len, int flags) {
    flags |= MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    EXPECT(mmap((void *)at, len, PROT_NONE, flags, -1, 0) != MAP_FAILED);
}

#ifdef LIBRARY
#include "work.h"

static void crowd(void) {
    uintptr_t driver = (uintptr_t)cuInit & -4096, free = driver - REACH, from, to;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (free < driver + REACH) {
        EXPECT(fscanf(maps, "%lx-%lx%*[^\n]", &from, &to) == 2);
        if (from > free) reserve(free, from - free, MAP_FIXED_NOREPLACE);
        if (to > free) free = to;
    }
    fclose(maps);
}

// The loader calls this when it has mapped the driver, and before any constructor.
static void (*while_loading(void))(void) {
    crowd();
    return crowd;
}

static void crowd_again(void) __attribute__((ifunc("while_loading")));

void run(void) {
    start();
    crowd_again();
    say("step", 0);
    for (int step = 1; getchar() == '\n'; step++) {
        work(step);
        say("step", step);
    }
}
#else
int main(int argc, char **argv) {
    // This keeps the driver away from the stack, which needs its room to grow.
    reserve(0, 2 * REACH, 0);
    void *library = dlopen(argv[argc - 1], RTLD_NOW);
    EXPECT(library);
    ((void (*)(void))dlsym(library, "run"))();
    return 0;
}
#endif
