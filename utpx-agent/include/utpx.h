/* utpx.h: the C API of the utpx agent, libutpx.so.
 *
 * The agent serves a managed allocation as a mirror: host pages and device pages that it keeps
 * coherent through page faults. Demotion moves a mirror permanently to pinned host memory.
 *
 * The agent is preloaded or absent, so look its functions up rather than link to it:
 *
 *     __typeof__(utpx_hold) *hold = UTPX_FIND(utpx_hold);     // NULL with no agent
 *
 * Functions, constants and trailing members of structures may be added. Nothing here is removed or
 * changes meaning. Ignore an event or a value that you do not know.
 *
 * Every function is thread-safe and preserves errno. None is async-signal-safe.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef UTPX_H
#define UTPX_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Incremented by each release that adds to this file. */
#define UTPX_API_VERSION 1

/* Needs <dlfcn.h>, with _GNU_SOURCE defined. */
#define UTPX_FIND(function) (__extension__(__typeof__(function) *) dlsym(RTLD_DEFAULT, #function))

/* What the functions return, unless they say otherwise. */
enum {
    UTPX_OK = 0,
    UTPX_ERROR_INVALID = 1,   /* A bad argument, or a hold from inside a stream callback. */
    UTPX_ERROR_NOT_FOUND = 2, /* There is no such allocation, subscription or counter. */
    UTPX_ERROR_GPU = 3,       /* The GPU library failed. */
    UTPX_ERROR_FORKED = 4     /* This is a forked child, which has none of the GPU's memory. */
};

/* The UTPX_API_VERSION that the agent was built with. */
uint32_t utpx_api_version(void);

/* 1 if the GPU library is hooked and the settings disable its managed allocator, and otherwise 0.
 * Ask once that library is loaded. */
int utpx_prevents_managed(void);

/* Allocations */

enum { UTPX_VENDOR_CUDA = 1, UTPX_VENDOR_HIP = 2 };

/* What the program asked for. */
enum {
    UTPX_KIND_MANAGED = 1,
    UTPX_KIND_DEVICE = 2, /* Allocated, or mapped at an address of the program's choice. */
    UTPX_KIND_PINNED = 3  /* Host memory, allocated or registered. */
};

/* Where the bytes are. Of an allocation's members, only this can change: from MIRROR to DEMOTED. */
enum {
    UTPX_HOME_HOST = 1,
    UTPX_HOME_DEVICE = 2,
    UTPX_HOME_MIRROR = 3,  /* On either side; see utpx_hold. */
    UTPX_HOME_DEMOTED = 4, /* A former mirror, on the host permanently. */
    UTPX_HOME_NATIVE = 5   /* Wherever the GPU library's own managed allocator puts them. */
};

typedef struct utpx_allocation {
    uint64_t id; /* Not 0, and never reused in this process. */
    void *start;
    size_t size;
    uint32_t kind;   /* UTPX_KIND_ */
    uint32_t home;   /* UTPX_HOME_ */
    uint32_t vendor; /* UTPX_VENDOR_ */
    int32_t device;  /* The ordinal that was current when it was made, or -1. */
} utpx_allocation;

/* Describes the allocation that `pointer` points into. Pass sizeof *out as `out_size`: members that
 * the agent does not know are set to 0. */
int utpx_query(const void *pointer, utpx_allocation *out, size_t out_size);

/* Events */

enum {
    UTPX_EVENT_ALLOCATED = 1, /* Before the call that made it returns. */
    UTPX_EVENT_FREEING = 2    /* Before the memory is released, by a free or with its context. */
};

/* Runs on the thread that allocates, frees or subscribes, so on several concurrently. It may call
 * the GPU library and these functions. `allocation` is valid only during the call. */
typedef void utpx_callback(uint32_t event, const utpx_allocation *allocation, void *context);

typedef uint64_t utpx_subscription;

/* Sets *out, reports each allocation that exists as ALLOCATED, and returns. Until the subscription
 * ends, an allocation's two events alternate, starting with ALLOCATED, and do not overlap across
 * threads. If memory outlives the call that announced FREEING, it is ALLOCATED again with the same
 * id: a free can fail, and only the last release of a primary context destroys it. */
int utpx_subscribe(utpx_callback *callback, void *context, utpx_subscription *out);

/* Ends a subscription, and waits for its callbacks on other threads, unless it is called from a
 * callback. Call it before freeing `context`: frees are reported during exit too. */
int utpx_unsubscribe(utpx_subscription subscription);

/* Holds */

/* What the holder does to the bytes. */
enum { UTPX_ACCESS_READ = 1, UTPX_ACCESS_READ_WRITE = 3 };

typedef struct utpx_held utpx_held;

/* Waits for the GPU work queued so far, downloads a range of one allocation, and keeps it on the
 * host, where Linux, other processes and DMA can access it. GPU work that needs a held
 * range demotes the allocation, so release it first where you can. It succeeds and does nothing on
 * memory that is not mirrored. On failure, *out is NULL. */
int utpx_hold(const void *start, size_t size, uint32_t access, utpx_held **out);

/* Ends a hold, from any thread. NULL is ignored. */
void utpx_release(utpx_held *held);

/* Counters */

/* Reads a total since the process started, by its name in the statistics: "faults", say. */
int utpx_counter(const char *name, uint64_t *out);

/* The counters' names, from index 0, and then NULL. They stay valid until the process exits. */
const char *utpx_counter_name(size_t index);

#ifdef __cplusplus
}
#endif

#endif
