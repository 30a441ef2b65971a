// Preloaded into the injector: kills it right after its DIE_AFTER-th change to another process, and
// with SEIZE_LATE makes it slow to PTRACE_SEIZE one.

#define _GNU_SOURCE

#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/types.h>
#include <unistd.h>

enum { GETREGS = 12, GETSIGINFO = 0x4202, GETREGSET = 0x4204, GETSIGMASK = 0x420a };
enum { SEIZE = 0x4206, PATCH_LEN = 5 };

static long step(long result) {
    static int steps;
    if (++steps == atoi(getenv("DIE_AFTER"))) kill(getpid(), SIGKILL);
    return result;
}

long ptrace(int request, pid_t pid, void *address, void *data) {
    long (*next)(int, pid_t, void *, void *) = dlsym(RTLD_NEXT, "ptrace");
    if (request == SEIZE && getenv("SEIZE_LATE")) usleep(100000);
    long result = next(request, pid, address, data);
    int reads = request == GETREGS || request == GETSIGINFO || request == GETREGSET ||
                request == GETSIGMASK;
    return reads ? result : step(result);
}

// There are hundreds of patches, of which every hundredth counts.
ssize_t pwrite64(int fd, const void *data, size_t len, off64_t at) {
    static int patches;
    ssize_t (*next)(int, const void *, size_t, off64_t) = dlsym(RTLD_NEXT, "pwrite64");
    ssize_t result = next(fd, data, len, at);
    return len == PATCH_LEN && patches++ % 100 ? result : step(result);
}
