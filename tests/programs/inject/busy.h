// Eight threads that check all they do, until a line of input comes. Then each uses a managed
// array.
#pragma once

#include <atomic>
#include <cerrno>
#include <csignal>
#include <dlfcn.h>
#include <sys/epoll.h>
#include <thread>
#include <ucontext.h>
#include <unistd.h>

#include "../cases/case.h"
#include "wait.h"

namespace {

constexpr size_t COUNT = 5'003;
std::atomic<bool> done, may_allocate_managed;
std::atomic<int> started;

void allocates() {
    unsigned char *blocks[64] = {};
    for (unsigned round = 0; !done; round++) {
        unsigned char *&block = blocks[round % 64];
        if (block) EXPECT_EQ(block[0], round % 64);
        std::free(block);
        block = static_cast<unsigned char *>(std::malloc(1 + round * 7919u % 200'000));
        block[0] = round % 64;
    }
}

void loads_libraries() {
    while (!done) {
        void *library = dlopen("libresolv.so.2", RTLD_NOW);
        EXPECT(library && !dlsym(library, "no_such_function") && dlerror());
        EXPECT_OK(dlclose(library));
    }
}

void sleeps() {
    int nothing = epoll_create1(0);
    for (epoll_event event; !done;) {
        EXPECT_OK(epoll_wait(nothing, &event, 1, 2));
        EXPECT_OK(usleep(1000));
    }
}

void starts_threads() {
    while (!done) {
        int result = 0;
        std::thread([&] { result = 1 + usleep(100); }).join();
        EXPECT_EQ(result, 1);
    }
}

// Spends its time in the first bytes of a hooked function, and in a signal handler that came there.
void calls_hooked_functions() {
    int *on_device = gpu::device(COUNT);
    std::signal(SIGRTMIN, [](int) { for (int i = 0; i < 100'000; i++) asm volatile(""); });
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = SIGRTMIN;
    event._sigev_un._tid = gettid();
    timer_t timer;
    itimerspec often{{0, 500'000}, {0, 500'000}};
    EXPECT_OK(timer_create(CLOCK_MONOTONIC, &event, &timer));
    EXPECT_OK(timer_settime(timer, 0, &often, nullptr));
    while (!done) EXPECT(!gpu::attributes(on_device).managed);
    EXPECT_OK(timer_delete(timer));
}

void computes() {
    for (errno = EDOM; !done;) {
        double sum = 0;
        static volatile double half = 0.5;
        for (int i = 1; i <= 1000; i++) sum += half * i;
        EXPECT(sum == 250'250 && errno == EDOM);
    }
}

void launches() {
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    std::vector<int> host(COUNT);
    for (int round = 0; !done; round++) {
        int *a = may_allocate_managed ? gpu::managed(COUNT) : gpu::device(COUNT);
        gpu::launch(stream, count_up, a, COUNT);
        gpu::launch(stream, add, a, COUNT, round);
        gpu::copy_async(host.data(), a, COUNT * sizeof(int), stream);
        gpu::synchronize(stream);
        EXPECT_EACH(host, COUNT, i + round);
        if (may_allocate_managed) EXPECT_EACH(a, COUNT, i + round);
        EXPECT_OK(gpu::release(a));
    }
}

void work(void (*busy)()) {
    gpu::use_device(0);
    started++;
    busy();
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    int *a = host_counted(COUNT);
    gpu::launch(stream, add, a, COUNT, 7);
    gpu::synchronize(stream);
    EXPECT_EACH(a, COUNT, i + 7);
}

} // namespace

inline void keep_busy(bool with_managed_memory) {
    may_allocate_managed = with_managed_memory;
    std::vector<std::thread> threads;
    for (auto busy : {allocates, loads_libraries, sleeps, starts_threads, calls_hooked_functions,
                      computes, launches, launches})
        threads.emplace_back(work, busy);
    while (started < 8) usleep(100);
    // The injector prefers a sleeping thread. This one is on a stack that it allocated itself, so
    // the injector skips it.
    static char stack[1 << 16];
    static ucontext_t waiting, back;
    getcontext(&waiting);
    waiting.uc_stack = {stack, 0, sizeof stack};
    waiting.uc_link = &back;
    makecontext(&waiting, await_injection, 0);
    EXPECT_OK(swapcontext(&back, &waiting));
    done = true;
    for (std::thread &thread : threads) thread.join();
}
