// Threads that leave a GPU call without returning from it. With -DDRIVER, a driver whose
// upload runs a function of the program's, as a real one runs an interposed `poll`.

#include <pthread.h>
#include <setjmp.h>
#include <string.h>
#include <sys/stat.h>
#include <ucontext.h>
#include <unistd.h>

#include <csignal>
#include <map>
#include <string>
#include <thread>

#include "expect.h"

extern "C" int cuGraphUpload(void (*meanwhile)());
extern "C" int cuMemAlloc_v2(size_t *address, size_t bytes);

#ifdef DRIVER

int cuGraphUpload(void (*meanwhile)()) {
    meanwhile();
    return 0;
}

int cuMemAlloc_v2(size_t *address, size_t bytes) {
    *address = 1 << 20;
    return bytes == 0;
}

#else

enum { FIBERS = 3, ROUNDS = 20 };

static ucontext_t scheduler, fibers[FIBERS];
static int current, progress[FIBERS];

static void yield() {
    swapcontext(&fibers[current], &scheduler);
}

// Each fiber has a call site of its own, so a wrong return address shows in the result.
template <int ME> static void work() {
    for (int round = 0; round < ROUNDS; round++) progress[ME] += !cuGraphUpload(yield);
}

static void prepare(size_t stack_bytes) {
    char *stacks = new char[FIBERS * stack_bytes];
    void (*bodies[])() = {work<0>, work<1>, work<2>};
    for (int index = 0; index < FIBERS; index++) {
        getcontext(&fibers[index]);
        fibers[index].uc_stack = {stacks + index * stack_bytes, 0, stack_bytes};
        fibers[index].uc_link = &scheduler;
        makecontext(&fibers[index], bodies[index], 0);
    }
}

static void resume(int index) {
    swapcontext(&scheduler, &fibers[current = index]);
}

static void take_turns(size_t stack_bytes, std::initializer_list<int> order) {
    prepare(stack_bytes);
    for (int round = 0; round <= ROUNDS; round++)
        for (int index : order) resume(index);
    for (int done : progress) EXPECT(done == ROUNDS);
}

static void migrate() {
    prepare(256 << 10);
    for (int round = 0; round <= ROUNDS; round++) std::thread(resume, 0).join();
}

static void jump() {
    static jmp_buf back;
    size_t address;
    if (!setjmp(back)) cuGraphUpload([] { longjmp(back, 1); });
    EXPECT(!cuMemAlloc_v2(&address, 4096));
}

static void exception() {
    try {
        cuGraphUpload([] { throw 7; });
    } catch (int) {
    }
}

static void cancel() {
    std::thread([] {
        pthread_cancel(pthread_self());
        cuGraphUpload([] { pause(); });
    }).join();
    // A join returns before the thread is gone, and a thread that ends with its process is not blamed.
    for (struct stat tasks; !stat("/proc/self/task", &tasks) && tasks.st_nlink > 3;) usleep(1000);
}

// The process ends while another thread is inside a call.
static void leave_waiting(void (*end)()) {
    static volatile bool is_inside;
    std::thread([] { cuGraphUpload([] { for (is_inside = true;;) pause(); }); }).detach();
    while (!is_inside) usleep(1000);
    end();
}

int main(int, char **argv) {
    std::map<std::string, void (*)()>{
        {"upwards", [] { take_turns(256 << 10, {0, 1, 2}); }},
        {"downwards", [] { take_turns(256 << 10, {2, 1, 0}); }},
        {"small", [] { take_turns(16 << 10, {1, 0, 2}); }},
        {"migrate", migrate},
        {"jump", jump},
        {"exception", exception},
        {"cancel", cancel},
        {"exit", [] { leave_waiting([] { cuGraphUpload([] { exit(0); }); }); }},
        {"abort", [] { leave_waiting(abort); }},
        {"crash", [] { std::thread([] { cuGraphUpload([] { raise(SIGSEGV); }); }).join(); }},
        {"trap", [] { cuGraphUpload([] { __builtin_trap(); }); }},
    }.at(argv[1])();
}

#endif
