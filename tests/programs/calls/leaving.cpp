// Threads that are cancelled in a hooked call, or otherwise leave it without returning.

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <functional>
#include <stdexcept>

#include "../cases/case.h"

using Action = std::function<void()>;

enum class ExitPath { Throw, Jump, Exit, Cancel };
static const std::vector<ExitPath> ALL_PATHS = {ExitPath::Throw, ExitPath::Jump, ExitPath::Exit,
                                                ExitPath::Cancel};

static thread_local std::string_view trapped;
static thread_local std::function<void(const uint64_t *)> before_leaving;
static thread_local ExitPath path;
static thread_local jmp_buf target;
static sem_t blocked;

static void leave() {
    if (path == ExitPath::Throw) throw std::runtime_error("from inside the call");
    if (path == ExitPath::Jump) longjmp(target, 1);
    if (path == ExitPath::Exit) pthread_exit(&target);
    for (sem_post(&blocked);;) pause();
}

static void observe(const char *symbol, const uint64_t *words) {
    if (trapped != symbol) return;
    trapped = {};
    if (before_leaving) before_leaving(words);
    leave();
}

static pthread_t start(const Action &action) {
    pthread_t thread;
    auto run = [](void *action) -> void * {
        gpu::use_device(0);
        (*static_cast<Action *>(action))();
        return nullptr;
    };
    EXPECT_OK(pthread_create(&thread, nullptr, run, const_cast<Action *>(&action)));
    return thread;
}

static void *join(pthread_t thread) {
    void *result;
    EXPECT_OK(pthread_join(thread, &result));
    return result;
}

// Leaves `call` by each path, from inside the driver's `symbol` if one is named. `check` follows,
// on the same thread if that survives.
static void for_exit_paths(const char *symbol, const Action &call, const Action &check,
                           std::vector<ExitPath> paths = ALL_PATHS) {
    gpu_sim_observe_calls(observe);
    sem_init(&blocked, 0, 0);
    for (ExitPath chosen : paths) {
        bool was_unwound = false;
        Action action = [&] {
            struct Witness {
                bool &flag;
                ~Witness() { flag = true; }
            } witness{was_unwound};
            path = chosen, trapped = symbol;
            try {
                if (!setjmp(target)) call(), fail_at(__FILE__, __LINE__, "it returned", 1, 0);
            } catch (const std::runtime_error &) {
            }
            int state;
            pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, &state);
            EXPECT_EQ(state, PTHREAD_CANCEL_ENABLE);
            check();
            // This would find whatever the call had left on the thread's list of cleanup handlers.
            pthread_exit(nullptr);
        };
        pthread_t thread = start(action);
        if (chosen == ExitPath::Cancel) sem_wait(&blocked), pthread_cancel(thread);
        void *result = join(thread);
        EXPECT_EQ(result == PTHREAD_CANCELED, chosen == ExitPath::Cancel);
        EXPECT(was_unwound);
        if (result) check();
    }
}

// The host and kernels still see each other's writes, which needs the hooks and every lock.
static void expect_usable(int *array) {
    for (size_t i = 0; i < N; i++) array[i] = int(i);
    gpu::run(add, array, N, 1);
    EXPECT_ON_BOTH_SIDES(array, N, i + 1);
}

CASE(launch) {
    int *array = host_counted();
    for_exit_paths("cuLaunchKernel", [&] { gpu::run(add, array, N, 1); },
                   [&] { expect_usable(array); });
}

CASE(wait_for_work) {
    int *array = host_counted();
    for_exit_paths("cuCtxSynchronize", [&] { gpu::run(add, array, N, 1); },
                   [&] { gpu::synchronize(), expect_usable(array); });
}

CASE(failed_free) {
    int *array = host_counted(), *plain = gpu::device(N);
    for_exit_paths("cuMemFree_v2", [&] { gpu::release(plain); }, [&] { expect_usable(array); });
    EXPECT_OK(gpu::release(plain));
}

CASE(held_output) {
    int *array = device_counted();
    size_t *sizes = reinterpret_cast<size_t *>(array + 1000);
    for_exit_paths("cuMemGetInfo_v2", [&] { cuMemGetInfo_v2(sizes, sizes + 1); },
                   [&] { expect_usable(array); });
}

// The host reads beside bytes that queued work has yet to write.
CASE(work_already_queued) {
    int *array = device_counted(), *plain = gpu::device(1), value = 0;
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    auto queue = [&](const uint64_t *words) {
        gpu::launch(stream, add_late, plain, 1, 50);
        EXPECT_OK(cuMemsetD32Async(words[0], unsigned(words[1]), words[2], CUstream(stream)));
    };
    auto call = [&] {
        before_leaving = queue;
        cuMemsetD32Async(CUdeviceptr(array), ++value, 1, CUstream(stream));
    };
    for_exit_paths("cuMemsetD32Async", call, [&] {
        EXPECT_EQ(array[1], 1);
        gpu::synchronize(stream);
        EXPECT_EQ(array[0], value);
    });
}

// The agent makes this call itself, as it uploads what the host has written.
CASE(agent_s_own_call) {
    int *array = host_counted();
    for_exit_paths("cuMemcpyAsync", [&] { array[0] = 1, gpu::run(add, array, N, 1); },
                   [&] { expect_usable(array); },
                   {ExitPath::Throw, ExitPath::Jump, ExitPath::Exit});
}

CASE(subscriber) {
    using Callback = void(uint32_t, const void *, void *);
    auto subscribe = (int (*)(Callback *, void *, uint64_t *))dlsym(RTLD_DEFAULT, "utpx_subscribe");
    auto unsubscribe = (int (*)(uint64_t))dlsym(RTLD_DEFAULT, "utpx_unsubscribe");
    int *array = host_counted();
    uint64_t subscription;
    auto listen = [](uint32_t, const void *, void *) { observe("listener", nullptr); };
    EXPECT_OK(subscribe(listen, nullptr, &subscription));
    for_exit_paths("listener", [] { gpu::managed(N); }, [&] { expect_usable(array); });
    EXPECT_OK(unsubscribe(subscription));
}

CASE(own_fault_handler) {
    int *array = device_counted();
    struct sigaction action = {};
    action.sa_handler = [](int) { leave(); };
    action.sa_flags = SA_NODEFER;
    EXPECT_OK(sigaction(SIGSEGV, &action, nullptr));
    void *page = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for_exit_paths("", [&] { *static_cast<volatile int *>(page) = 1; },
                   [&] { expect_usable(array); });
}

// The agent reads the argument, and faults.
CASE(jump_out_of_the_agent) {
    int *array = device_counted();
    signal(SIGSEGV, [](int) { longjmp(target, 1); });
    void *page = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    auto kernel = reinterpret_cast<const void *>(count_up);
    if (!setjmp(target))
        gpu::launch_with(gpu::Form::Plain, nullptr, kernel, static_cast<void **>(page));
    expect_usable(array);
}

// The stub MPI calls the driver, as a GPU-aware MPI does.
CASE(mpi_receive) {
    using Receive = int(void *, int, int, int, int, int, void *);
    EXPECT(dlopen(getenv("MPI_LIBRARY"), RTLD_NOW | RTLD_GLOBAL));
    auto receive = reinterpret_cast<Receive *>(dlsym(RTLD_DEFAULT, "MPI_Recv"));
    int *array = device_counted();
    for_exit_paths("cuCtxSynchronize", [&] { receive(array, 100, 4, 0, 0, 0, nullptr); },
                   [&] { expect_usable(array); },
                   {ExitPath::Throw, ExitPath::Exit, ExitPath::Cancel});
}

// No call here is a cancellation point without the agent.
CASE(pending_cancellation) {
    bool got_through = false;
    Action action = [&] {
        pthread_cancel(pthread_self());
        int *array = host_counted(), *other = device_counted();
        gpu::copy(other, array, BYTES);
        gpu::memset(other, 0, 64);
        for (int round = 0; round < 5; round++) expect_usable(array);
        EXPECT_OK(gpu::release(other));
        // This one demotes, with a warning.
        gpu::run_on_host(nullptr, [](void *) {}, nullptr);
        expect_usable(array);
        got_through = true;
        pthread_testcancel();
    };
    EXPECT(join(start(action)) == PTHREAD_CANCELED && got_through);
}

// Each launch finds another thread's fault just handled, and sleeps for it.
CASE(cancellation_beside_faults) {
    int *array = device_counted(), *other = device_counted();
    for (int round = 0; round < 20; round++) {
        Action action = [&] {
            pthread_cancel(pthread_self());
            for (int launch = 0; launch < 20; launch++) gpu::launch(nullptr, add, other, 1, 1);
            pthread_testcancel();
        };
        pthread_t thread = start(action);
        void *result;
        while (pthread_tryjoin_np(thread, &result)) *static_cast<volatile int *>(array) = 1;
        EXPECT(result == PTHREAD_CANCELED);
    }
    gpu::synchronize();
    EXPECT_EQ(other[0], 400);
}
