// One thread that stays in the state that its argument names until it gets SIGUSR1 or a line of
// input. It then checks that nothing about it has changed.
//
// Usage: state STATE [COMMAND...]. A command takes its place, once it is confined or traced.

#define _GNU_SOURCE

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../confine.h"
#include "../expect.h"

static volatile sig_atomic_t done;

static void finish(int signal) { done = signal; }

// This takes the address of `write`, so a build at a fixed address exports a PLT stub for it.
static void say(const char *line) {
    ssize_t (*volatile put)(int, const void *, size_t) = write;
    EXPECT(put(1, line, strlen(line)) > 0);
}

// Keeps a pattern in the red zone, in the upper halves of vector registers, in registers that calls
// may change and in the direction flag.
static void spin(void) {
    static const unsigned long pattern[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    static unsigned long vectors[2][8], words[20];
    int wide = __builtin_cpu_supports("avx512f");
    __asm__ volatile("sub $256, %%rsp\n"
                     "test %[wide], %[wide]; jz 1f; vmovdqu64 (%[in]), %%zmm31\n"
                     "1: vmovdqu (%[in]), %%ymm0\n"
                     "mov $16, %%ecx\n"
                     "2: mov %%rcx, -136(%%rsp,%%rcx,8); loop 2b\n"
                     "mov $41, %%ecx; mov $42, %%r11d; std\n"
                     "3: cmpl $0, %[done]; je 3b\n"
                     "mov %%rcx, 128(%[words]); mov %%r11, 136(%[words])\n"
                     "mov $16, %%ecx\n"
                     "4: mov -136(%%rsp,%%rcx,8), %%r11; mov %%r11, -8(%[words],%%rcx,8); loop 4b\n"
                     "pushf; popq 144(%[words]); cld\n"
                     "vmovdqu %%ymm0, (%[out])\n"
                     "test %[wide], %[wide]; jz 5f; vmovdqu64 %%zmm31, 64(%[out])\n"
                     "5: add $256, %%rsp\n"
                     :
                     : [in] "r"(pattern), [out] "r"(vectors), [words] "r"(words), [wide] "r"(wide),
                       [done] "m"(done)
                     : "rcx", "r11", "xmm0", "memory", "cc");
    for (unsigned i = 0; i < 16; i++) EXPECT(words[i] == i + 1);
    EXPECT(words[16] == 41 && words[17] == 42 && words[18] & 1 << 10);
    EXPECT(!memcmp(vectors[0], pattern, 32) && (!wide || !memcmp(vectors[1], pattern, 64)));
}

static void read_line(void) {
    char line;
    EXPECT(read(0, &line, 1) == 1);
}

static void wait_in_epoll(void) {
    struct epoll_event event = {.events = EPOLLIN};
    int set = epoll_create1(0);
    EXPECT(!epoll_ctl(set, EPOLL_CTL_ADD, 0, &event) && epoll_wait(set, &event, 1, -1) == 1);
}

static void wait_in_poll(void) { EXPECT(poll(&(struct pollfd){0, POLLIN, 0}, 1, 60000) == 1); }

static void wait_for_signal(void) {
    sigset_t none;
    sigemptyset(&none);
    EXPECT(sigsuspend(&none) == -1 && errno == EINTR && done);
    errno = EDOM;
}

// The test injects after 0.5 s, which a call that restarted from the beginning would not count.
static void sleep_until_signalled(void) {
    struct timespec start, end, left;
    clock_gettime(CLOCK_MONOTONIC, &start);
    EXPECT(nanosleep(&(struct timespec){100, 0}, &left) == -1 && done);
    clock_gettime(CLOCK_MONOTONIC, &end);
    long seconds = end.tv_sec - start.tv_sec + left.tv_sec - 100;
    EXPECT(seconds * 1000 + (end.tv_nsec - start.tv_nsec + left.tv_nsec) / 1000000 < 500);
    errno = EDOM;
}

static void allocate(void) {
    for (size_t round = 0; !done; round++) {
        char *volatile block = malloc(2000 + round % 5000);
        free(block);
    }
}

static void confine_as(const char *name) {
    if (!strcmp(name, "kill_on_memfd")) {
        EXPECT(!confine(SYS_memfd_create, SECCOMP_RET_KILL_PROCESS));
    } else if (!strcmp(name, "kill_on_userfaultfd")) {
        EXPECT(!confine(SYS_userfaultfd, SECCOMP_RET_KILL_PROCESS));
    } else if (!strcmp(name, "as_in_docker")) {
        EXPECT(!confine(SYS_userfaultfd, SECCOMP_RET_ERRNO | EPERM));
        EXPECT(!confine(SYS_clone3, SECCOMP_RET_ERRNO | ENOSYS));
        EXPECT(!confine(SYS_unshare, SECCOMP_RET_ERRNO | EPERM));
    }
}

static void *outlive_main(void *main_thread) {
    EXPECT(!pthread_join(*(pthread_t *)main_thread, NULL));
    say("ready\n");
    read_line();
    say("right\n");
    exit(0);
}

int main(int argc, char **argv) {
    const char *name = argv[1];
    confine_as(name);
    if (!strcmp(name, "traced")) {
        int status;
        if (fork()) return wait(&status) < 0 || status != 0;
        EXPECT(!ptrace(PTRACE_TRACEME, 0, NULL, NULL));
    }
    if (argc > 2) return execv(argv[2], argv + 2);
    if (!strcmp(name, "main_has_ended")) {
        static pthread_t self, other;
        self = pthread_self();
        EXPECT(!pthread_create(&other, NULL, outlive_main, &self));
        pthread_exit(NULL);
    }

    static char alternate[1 << 16];
    stack_t stack = {alternate, 0, sizeof alternate};
    sigset_t blocked = {0}, found = {0};
    sigaddset(&blocked, SIGHUP);
    if (!strcmp(name, "sigsuspend")) sigaddset(&blocked, SIGUSR1);
    EXPECT(!sigaltstack(&stack, NULL) && !sigprocmask(SIG_SETMASK, &blocked, NULL));
    signal(SIGUSR1, finish);
    say("ready\n");
    errno = EDOM;
    if (!strcmp(name, "spin")) spin();
    else if (!strcmp(name, "malloc")) allocate();
    else if (!strcmp(name, "epoll")) wait_in_epoll();
    else if (!strcmp(name, "poll")) wait_in_poll();
    else if (!strcmp(name, "sigsuspend")) wait_for_signal();
    else if (!strcmp(name, "sleep")) sleep_until_signalled();
    else read_line();
    EXPECT(errno == EDOM);
    EXPECT(!sigaltstack(NULL, &stack) && stack.ss_sp == alternate && stack.ss_flags == 0);
    EXPECT(!sigprocmask(SIG_SETMASK, NULL, &found) && !memcmp(&found, &blocked, 8));
    say("right\n");
    return 0;
}
