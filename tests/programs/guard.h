// Keeps test programs away from a real driver's managed allocator, which can hang a shared GPU.
#pragma once

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Whether the agent is certain to serve or refuse every managed allocation itself. Ask once the
// driver is loaded.
static inline int agent_prevents_managed_memory(void) {
    int (*prevents)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "utpx_prevents_managed");
    return prevents && prevents() == 1;
}

// Call before allocating managed memory. Exits unless that is safe.
static inline void require_safe_managed_memory(const char *device_name) {
    if (strcmp(device_name, "Simulated GPU") == 0 || agent_prevents_managed_memory()) return;
    fprintf(stderr,
            "refusing to allocate managed memory on %s: the agent is missing, has no hooks in, or "
            "has the native fallback; use `utpx-trace run --fallback host`\n",
            device_name);
    exit(3);
}
