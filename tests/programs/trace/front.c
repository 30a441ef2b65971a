// Forwards calls to the driver in BEHIND. With -DTOOL it also rounds allocations up, and with
// -DSTUB it only fails.

#include <dlfcn.h>
#include <stddef.h>

#ifdef STUB

int cuLaunchKernel(void) {
    return 34;
}

#else

static int (*launch)(void *), (*allocate)(size_t *, size_t);

__attribute__((constructor)) static void find_driver(void) {
    void *driver = dlopen(BEHIND, RTLD_NOW);
    launch = dlsym(driver, "cuLaunchKernel");
    allocate = dlsym(driver, "cuMemAlloc_v2");
}

int cuLaunchKernel(void *kernel) {
    return launch(kernel);
}

#endif

int cuMemAlloc_v2(size_t *address, size_t bytes) {
#if defined STUB
    return address && bytes ? 34 : 1;
#elif defined TOOL
    return allocate(address, bytes | 0xffff);
#else
    return allocate(address, bytes);
#endif
}
