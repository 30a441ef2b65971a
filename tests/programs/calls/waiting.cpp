// A thread that runs the program's code while it is inside a wait for the GPU.

#include <cuda.h>
#include <pthread.h>
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "../cases/case.h"

// Runs once, inside the thread's next wait.
static thread_local void (*in_wait)();

static void observe(const char *symbol, const uint64_t *) {
    if (in_wait && std::string_view(symbol) == "cuCtxSynchronize")
        std::exchange(in_wait, nullptr)();
}

static void expect_usable(int *array) {
    for (size_t i = 0; i < N; i++) array[i] = int(i);
    gpu::run(add, array, N, 1);
    EXPECT_ON_BOTH_SIDES(array, N, i + 1);
}

// As a job does that saves its state when the scheduler ends it.
CASE(exit_from_handler) {
    static int *array = device_counted();
    atexit([] {
        expect_usable(array);
        EXPECT_OK(gpu::release(array));
    });
    signal(SIGTERM, [](int) { exit(0); });
    gpu_sim_observe_calls(observe);
    in_wait = [] { raise(SIGTERM); };
    gpu::synchronize();
    EXPECT(false);
}

struct Fiber {
    ucontext_t own, scheduler;
    std::vector<char> stack = std::vector<char>(256 << 10);
    int *array = device_counted();
    bool is_over = false;
    static inline Fiber *current;

    Fiber() {
        getcontext(&own);
        own.uc_stack = {stack.data(), 0, stack.size()};
        own.uc_link = &scheduler;
        makecontext(&own, body, 0);
    }

    // It runs until it waits.
    void resume() {
        current = this;
        in_wait = [] { swapcontext(&current->own, &current->scheduler); };
        swapcontext(&scheduler, &own);
        in_wait = nullptr;
    }

    static void body() {
        expect_usable(current->array);
        current->is_over = true;
    }
};

CASE(fibers) {
    int *array = device_counted(), order[] = {0, 1, 2};
    gpu_sim_observe_calls(observe);
    std::thread([&] {
        gpu::use_device(0);
        do {
            Fiber fibers[3];
            for (Fiber &fiber : fibers) {
                fiber.resume();
                EXPECT(!fiber.is_over);
            }
            for (int next : order) {
                expect_usable(array);
                while (!fibers[next].is_over) fibers[next].resume();
            }
        } while (std::next_permutation(order, order + 3));
        expect_usable(array);
        // This would find whatever the calls had left on the thread's list of cleanup handlers.
        pthread_exit(nullptr);
    }).join();
}

CASE(fiber_changes_threads) {
    Fiber fiber;
    gpu_sim_observe_calls(observe);
    while (!fiber.is_over)
        std::thread([&] { gpu::use_device(0), fiber.resume(), pthread_exit(nullptr); }).join();
}
