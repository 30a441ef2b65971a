// A driver with managed memory of its own, and too little else for the agent to hook it.

#include <stdlib.h>

int cuMemAllocManaged(void **out, size_t bytes) {
    *out = malloc(bytes);
    return *out ? 0 : 2;
}
