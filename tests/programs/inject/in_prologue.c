// Two threads wait in the middle of the bytes that a hook replaces: one on a page fault, and one
// behind a signal handler.

#define _GNU_SOURCE

#include <cuda.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../expect.h"

enum { PAGE = 4096, STACK = 64 * PAGE, TRAP_FLAG = 1 << 8 };

// `push rbp; mov rbp, rsp; push r12`, of which the patch replaces the last two.
static const unsigned char PROLOGUE[] = {0x55, 0x48, 0x89, 0xe5, 0x41, 0x54};
static const unsigned char *function, *second_push;
static sem_t arrived, injected;

// Calls the function with a null argument, on `stack` if there is one, and with these flags set.
static long call(char *stack, long flags) {
    long result, argument = 0;
    __asm__ volatile("mov %%rsp, %%rbx; sub $256, %%rsp; and $-16, %%rsp\n"
                     "pushf; or %%rdx, (%%rsp); popf\n"
                     "test %%rsi, %%rsi; cmovnz %%rsi, %%rsp\n"
                     "call *%%rax; mov %%rbx, %%rsp"
                     : "=a"(result), "+D"(argument), "+S"(stack), "+d"(flags)
                     : "0"(function)
                     : "rbx", "rcx", "r8", "r9", "r10", "r11", "memory", "cc");
    return (int)result;
}

static void *fault_inside(void *stack) { return (void *)call(stack, 0); }

static void *step_inside(void *unused) { return (void *)call(unused, TRAP_FLAG); }

static void on_step(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (signal != info->si_signo || registers[REG_RIP] != (greg_t)second_push) return;
    registers[REG_EFL] &= ~TRAP_FLAG;
    sem_post(&arrived);
    EXPECT(!sem_wait(&injected));
}

int main(void) {
    function = (const unsigned char *)cuCtxSynchronize;
    const unsigned char *prologue =
        memmem(function, 4 + sizeof PROLOGUE, PROLOGUE, sizeof PROLOGUE);
    EXPECT(prologue);
    second_push = prologue + 4;
    long expected = call(NULL, 0);

    // The first push fills the stack's top page, and the second waits for the one below.
    char *stack = mmap(NULL, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *top = stack + STACK - PAGE;
    int faults = syscall(SYS_userfaultfd, O_CLOEXEC);
    struct uffdio_register below = {{(long)top - PAGE, PAGE}, UFFDIO_REGISTER_MODE_MISSING, 0};
    EXPECT(!ioctl(faults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}));
    EXPECT(!ioctl(faults, UFFDIO_REGISTER, &below));
    struct sigaction stepping = {.sa_sigaction = on_step, .sa_flags = SA_SIGINFO};
    EXPECT(!sigaction(SIGTRAP, &stepping, NULL));

    pthread_t threads[2];
    struct uffd_msg fault;
    EXPECT(!pthread_create(&threads[0], NULL, fault_inside, top + 16));
    EXPECT(!pthread_create(&threads[1], NULL, step_inside, NULL));
    EXPECT(read(faults, &fault, sizeof fault) == sizeof fault && !sem_wait(&arrived));
    EXPECT(write(1, "ready\n", 6) == 6 && getchar() == '\n');

    EXPECT(prologue[1] == 0xe9 && !close(faults) && !sem_post(&injected));
    for (int i = 0; i < 2; i++) {
        void *result;
        EXPECT(!pthread_join(threads[i], &result) && (long)result == expected);
    }
    puts("right");
    return 0;
}
