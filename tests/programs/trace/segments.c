// Virtual memory as allocators use it. With -DDRIVER, a driver for it that only hands out handles,
// because the simulator has no imports, retained handles or memory on the host.

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "expect.h"

enum { MIB = 1 << 20, ON_DEVICE = 1, ON_HOST_NODE = 3 };

struct properties {
    int type, handle_types, location, id;
};

int cuMemCreate(uint64_t *handle, size_t bytes, const struct properties *, uint64_t flags);
int cuMemImportFromShareableHandle(uint64_t *handle, void *shared, int type);
int cuMemRetainAllocationHandle(uint64_t *handle, uint64_t address);
int cuMemMap(uint64_t address, size_t bytes, size_t offset, uint64_t handle, uint64_t flags);
int cuMemUnmap(uint64_t address, size_t bytes);
int cuMemRelease(uint64_t handle);
int cuMemcpy(uint64_t dst, uint64_t src, size_t bytes);

#ifdef DRIVER

static uint64_t handles, mapped[1024];

int cuMemCreate(uint64_t *handle, size_t bytes, const struct properties *wanted, uint64_t flags) {
    *handle = ++handles;
    return bytes > 1024ul * MIB || wanted->type != 1 || flags ? 2 : 0;
}

int cuMemImportFromShareableHandle(uint64_t *handle, void *shared, int type) {
    *handle = ++handles;
    return !shared || !type;
}

int cuMemRetainAllocationHandle(uint64_t *handle, uint64_t address) {
    return !(*handle = mapped[address / MIB]);
}

int cuMemMap(uint64_t address, size_t bytes, size_t offset, uint64_t handle, uint64_t flags) {
    for (size_t at = 0; at < bytes; at += MIB) mapped[(address + at) / MIB] = handle;
    return offset || flags;
}

int cuMemUnmap(uint64_t address, size_t bytes) {
    memset(&mapped[address / MIB], 0, bytes / MIB * sizeof *mapped);
    return 0;
}

int cuMemRelease(uint64_t handle) {
    return handle > handles;
}

int cuMemcpy(uint64_t dst, uint64_t src, size_t bytes) {
    return !dst || !src || !bytes;
}

#else

static uint64_t create(size_t mib, int location, int id) {
    uint64_t handle;
    EXPECT(!cuMemCreate(&handle, mib * MIB, &(struct properties){1, 0, location, id}, 0));
    return handle;
}

static uint64_t map(size_t at, size_t mib, uint64_t handle) {
    EXPECT(!cuMemMap(at * MIB, mib * MIB, 0, handle, 0));
    return handle;
}

static void unmap(size_t at, size_t mib) {
    EXPECT(!cuMemUnmap(at * MIB, mib * MIB));
}

static void release(uint64_t handle) {
    EXPECT(!cuMemRelease(handle));
}

static void lifetimes(void) {
    uint64_t handle;
    // Of five pages that only their mappings keep alive, one call frees three: 40 MiB remain.
    for (int page = 0; page < 5; page++) release(map(100 + 20 * page, 20, create(20, ON_DEVICE, 0)));
    unmap(140, 60);
    // Kept alive by its handle alone; by the second of two mappings; by a retained reference.
    map(200, 2, create(2, ON_DEVICE, 1)), unmap(200, 2);
    release(map(210, 4, map(220, 4, create(4, ON_DEVICE, 1)))), unmap(210, 4);
    release(map(230, 8, create(8, ON_DEVICE, 1)));
    EXPECT(!cuMemRetainAllocationHandle(&handle, 233 * MIB));
    unmap(230, 8);
    // Kept alive by nothing.
    release(create(16, ON_DEVICE, 1));
    release(map(240, 32, create(32, ON_DEVICE, 1)));
    EXPECT(!cuMemRetainAllocationHandle(&handle, 240 * MIB));
    release(handle), unmap(240, 32);

    map(300, 6, create(6, ON_HOST_NODE, 5));
    EXPECT(!cuMemImportFromShareableHandle(&handle, &handle, 1));
    map(400, 64, handle);
    EXPECT(!cuMemcpy(401 * MIB, 301 * MIB, 77));
    EXPECT(cuMemCreate(&handle, 2048ul * MIB, &(struct properties){1, 0, ON_DEVICE, 1}, 0));
}

// The tracer attaches at the pause.
static void late(void) {
    uint64_t kept = create(10, ON_DEVICE, 0), dropped = create(20, ON_DEVICE, 0);
    uint64_t old = map(500, 40, create(40, ON_DEVICE, 0));
    puts("ready"), fflush(stdout), getchar();
    unmap(500, 40), release(old);
    map(100, 10, map(110, 10, kept));
    release(map(200, 20, dropped)), unmap(200, 20);
}

int main(int argc, char **argv) {
    argc > 1 && !strcmp(argv[1], "late") ? late() : lifetimes();
}

#endif
