// A library with the driver's FUNCTIONS that is not a driver. It is a STUB, or forwards each call
// to the library in the variable REAL_DRIVER, by a call or with JUMPS. A LARGE one is tool-sized.

#define _GNU_SOURCE

#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef STUB

#define F(name) int name(void) { return 34; }

#else

static void *real(const char *name) {
    static void *driver;
    if (!driver) driver = dlopen(getenv("REAL_DRIVER"), RTLD_NOW);
    return dlsym(driver, name);
}

// As a driver's might, it needs to run on the thread that loads the library.
__attribute__((constructor)) static void require_first_thread(void) {
    if (gettid() != getpid()) abort();
}

#ifdef JUMPS
#define F(name)                                                                                    \
    __attribute__((used)) static void *real_##name;                                                \
    __attribute__((constructor)) static void find_##name(void) { real_##name = real(#name); }      \
    __asm__(".pushsection .text; .globl " #name "; .type " #name ", @function;" #name ":"          \
            "jmp *real_" #name "(%rip); .size " #name ", 6; .popsection");
#else
// What does not fit in registers.
struct rest {
    long words[10];
};
#define F(name)                                                                                    \
    int name(long a, long b, long c, long d, long e, long f, struct rest rest) {                   \
        return ((__typeof__(&name))real(#name))(a, b, c, d, e, f, rest);                           \
    }
#endif

#endif

FUNCTIONS

#ifdef LARGE
__asm__(".pushsection .text; .skip 1 << 20; .popsection");
#endif
