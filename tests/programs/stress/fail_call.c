// Preloaded after the agent. FAIL_SYSTEM_CALL=N fails the Nth call that the agent makes to one of
// libc's system call wrappers, before it has any effect.
//
// Writing is spared, since the agent's message needs it. So are futex and gettid, which never fail.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

static int fails(void *caller, const char *name) {
    static atomic_long calls;
    const char *chosen = getenv("FAIL_SYSTEM_CALL");
    Dl_info info;
    if (!chosen || !dladdr(caller, &info) || !strstr(info.dli_fname, "libutpx.so")) return 0;
    if (++calls != atol(chosen)) return 0;
    dprintf(2, "injected: %s\n", name);
    return 1;
}

// Every argument is an integer or a pointer, so one signature serves all.
typedef long Wrapper(long, long, long, long, long, long, long);

#define WRAP_IF(condition, name, error, result)                                                    \
    Wrapper wrapped_##name __asm__(#name);                                                         \
    long wrapped_##name(long a, long b, long c, long d, long e, long f, long g) {                  \
        static Wrapper *_Atomic real;                                                              \
        if (!real) real = dlsym(RTLD_NEXT, #name);                                                 \
        if (!(condition) || !fails(__builtin_return_address(0), #name))                            \
            return real(a, b, c, d, e, f, g);                                                      \
        errno = error;                                                                             \
        return result;                                                                             \
    }
#define WRAP(name, error) WRAP_IF(1, name, error, -1)

WRAP(fallocate, ENOSPC)
WRAP(fcntl, EMFILE)
WRAP(fstat, ENOMEM)
WRAP(fstat64, ENOMEM)
WRAP(ftruncate, EFBIG)
WRAP(getrlimit, EPERM)
WRAP(ioctl, ENOMEM)
WRAP(lseek, EINVAL)
WRAP(lseek64, EINVAL)
WRAP(madvise, ENOMEM)
WRAP(memfd_create, EMFILE)
WRAP(mmap, ENOMEM)
WRAP(mmap64, ENOMEM)
WRAP(mprotect, ENOMEM)
WRAP(msync, ENOMEM)
WRAP(munmap, ENOMEM)
WRAP(open64, EMFILE)
WRAP(poll, ENOMEM)
WRAP(prctl, EPERM)
WRAP(process_vm_readv, EPERM)
WRAP(pwrite64, EIO)
WRAP(read, EIO)
WRAP(statx, ENOMEM)
WRAP_IF(1, pthread_create, EAGAIN, EAGAIN)
WRAP_IF(a != SYS_futex && a != SYS_gettid, syscall, EPERM, -1)
