// Keeps test programs away from a real driver's managed allocator, which can hang a shared GPU.
#pragma once

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Call with the driver loaded, before allocating managed memory. Exits unless the device is the
// simulator or the agent is certain to serve the allocation itself.
static inline void require_safe_managed_memory(const char *device_name) {
    if (strcmp(device_name, "Simulated GPU") == 0) return;
    int (*prevents_managed)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "utpx_prevents_managed");
    if (prevents_managed && prevents_managed() == 1) return;
    fprintf(stderr,
            "refusing to allocate managed memory on %s: %s; use `utpx-trace run --fallback host`\n",
            device_name,
            prevents_managed ? "the agent has no hooks in, or its fallback is native"
                             : "the agent is not loaded");
    exit(3);
}
