// A driver with managed memory of its own, and too little else for the agent to hook it.

#include <stdlib.h>

int cuMemAllocManaged(void **out, size_t bytes) {
    *out = malloc(bytes);
    return *out ? 0 : 2;
}

#ifdef LARGE
// As a vendor's library of an old version: it has much code, and opens others as a forwarder does.
#include <dlfcn.h>

__asm__(".pushsection .text; .fill 3 << 20, 1, 0xcc; .popsection");

void *find_in_compiler(void *compiler, const char *name) { return dlsym(compiler, name); }
#endif
