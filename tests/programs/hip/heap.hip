// A heap as ROCm 7's --hipstdpar-interpose-alloc makes it, for the stacks that lack that option.

#include <malloc.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <numeric>
#include <thread>

#include "../cases/main.cpp"
#include "../shim/runtime.hip"

extern "C" void *__libc_memalign(size_t, size_t);
extern "C" void __libc_free(void *);

constexpr size_t LARGE = 3 * N;

static int *advised(size_t count, size_t alignment = 16) {
    void *block = __libc_memalign(alignment, count * sizeof(int));
    EXPECT_OK(hipMemAdvise(block, count * sizeof(int), hipMemAdviseSetAccessedBy, 0));
    return static_cast<int *>(block);
}

static void release(int *block) {
    (void)hipMemAdvise(block, UINT64_MAX, hipMemAdviseUnsetAccessedBy, 0);
    (void)hipGetLastError();
    __libc_free(block);
}

// Such a program advises on its stack before it allocates.
static int *counted(size_t count = LARGE, size_t alignment = 16) {
    [[maybe_unused]] static int *first = advised(1);
    int *block = advised(count, alignment);
    gpu::run(count_up, block, count);
    return block;
}

CASE(small_heap_block_leads_a_kernel_to_a_large_one) {
    for (size_t alignment : {16, 4096, 1 << 16, 2 << 20}) {
        int *a = counted(LARGE, alignment);
        EXPECT_EQ(uintptr_t(a) % alignment, 0);
        Span *span = reinterpret_cast<Span *>(advised(4));
        *span = {a, LARGE};
        a[7] = 0;
        gpu::run(add_through, span, 2);
        EXPECT_EACH(a, LARGE, i == 7 ? 2 : i + 2);
        release(a);
    }
}

CASE(plain_code_frees_and_resizes_heap_blocks) {
    void (*volatile free_by_pointer)(void *) = free;
    free_by_pointer(counted());
    operator delete(counted());
    std::thread(free, counted()).join();

    int *a = counted();
    EXPECT(malloc_usable_size(a) >= LARGE * sizeof(int));
    a = static_cast<int *>(realloc(a, N * sizeof(int)));
    EXPECT_EACH(a, N, i);
    EXPECT(!realloc(a, 0));
    a = static_cast<int *>(reallocarray(counted(), 2 * LARGE, sizeof(int)));
    EXPECT_EACH(a, LARGE, i);
    a[2 * LARGE - 1] = 1;
    free(a);
}

// The device has room for only a few of them.
CASE(freed_heap_blocks_give_their_device_memory_back) {
    for (int round = 0; round < 40; round++) {
        int *a = counted();
        EXPECT_EQ(a[round], round);
        round % 2 ? release(a) : free(a);
    }
}

CASE(freeing_a_heap_block_waits_for_no_kernel) {
    int *a = counted(), *b = counted(), *flags = gpu::pinned(3);
    flags[0] = flags[1] = flags[2] = 0;
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    gpu::launch(stream, handshake, flags, 5000);
    free(a);
    std::thread waiter([&] { gpu::synchronize(stream); });
    usleep(100000);
    free(b);
    *static_cast<volatile int *>(flags + 1) = 1;
    waiter.join();
    EXPECT_EQ(flags[2], 1);
    EXPECT_EQ(counted()[9], 9);
}

CASE(host_function_frees_a_heap_block) {
    int *a = counted();
    auto callback = [](hipStream_t, hipError_t, void *block) { free(block); };
    EXPECT_OK(hipStreamAddCallback(nullptr, callback, a, 0));
    gpu::synchronize();
    EXPECT_EQ(counted()[9], 9);
}

CASE(heap_block_is_registered_and_copied_but_not_freed_by_the_runtime) {
    int *a = counted(), *on_device = gpu::device(LARGE);
    EXPECT_EQ(hipFree(a), hipErrorInvalidValue);
    EXPECT_EQ(hipGetLastError(), hipErrorInvalidValue);
    EXPECT_OK(hipHostRegister(a, LARGE * sizeof(int), hipHostRegisterDefault));
    gpu::copy(on_device, a, LARGE * sizeof(int), Direction::ToDevice);
    gpu::run(add, on_device, LARGE, 5);
    gpu::copy(a, on_device, LARGE * sizeof(int), Direction::ToHost);
    EXPECT_OK(hipHostUnregister(a));
    EXPECT_EACH(a, LARGE, i + 5);
    release(a);
}

CASE(heap_block_outlives_a_device_reset) {
    int *a = counted();
    device_counted();
    EXPECT_OK(hipDeviceReset());
    EXPECT_EACH(a, LARGE, i);
    gpu::run(add, a, LARGE, 1);
    EXPECT_EACH(a, LARGE, i + 1);
    release(a);
    EXPECT_EQ(counted()[9], 9);
}

CASE(forked_child_and_exit_handler_use_and_free_a_heap_block) {
    static int *a = counted();
    if (fork() == 0) {
        a = static_cast<int *>(realloc(a, 2 * LARGE * sizeof(int)));
        _exit(a[LARGE - 1] != int(LARGE - 1));
    }
    int status;
    EXPECT(wait(&status) > 0 && status == 0);
    atexit([] { a[9] == 9 ? free(a) : _exit(1); });
}

CASE(forked_child_reads_a_large_heap_block) {
    const size_t count = 10 << 20;
    int *a = counted(count);
    if (fork() == 0) _exit(a[count - 1] != int(count - 1));
    int status;
    EXPECT(wait(&status) > 0 && status == 0);
    EXPECT_EQ(a[9], 9);
}

CASE(forked_child_frees_a_heap_block_that_another_thread_was_measuring) {
    int *a = counted(N * 2);
    std::atomic<bool> done{false};
    std::thread measurer([&] {
        while (!done) EXPECT(malloc_usable_size(a) > 0);
    });
    for (int round = 0; round < 20; round++) {
        if (fork() == 0) alarm(20), free(a), _exit(0);
        int status;
        EXPECT(wait(&status) > 0 && status == 0);
    }
    done = true;
    measurer.join();
}

// stdio flushes after every exit handler, the runtime's too.
CASE(heap_block_is_read_after_the_runtime_has_shut_down) {
    static int *a = counted();
    cookie_io_functions_t functions = {};
    functions.write = [](void *, const char *, size_t) -> ssize_t { _exit(a[LARGE - 1] != int(LARGE - 1)); };
    fputc('x', fopencookie(nullptr, "w", functions));
    exit(2);
}

static void expect_copies_to_finish_before_they_return(int *a) {
    int *on_device = gpu::device(LARGE);
    for (int round = 0; round < 10; round++) {
        a[LARGE - 1] = round;
        EXPECT_OK(hipMemcpyAsync(on_device, a, LARGE * sizeof(int), hipMemcpyDefault, nullptr));
        a[LARGE - 1] = -1;
        EXPECT_OK(hipMemcpyAsync(a, on_device, LARGE * sizeof(int), hipMemcpyDefault, nullptr));
        EXPECT_EQ(a[LARGE - 1], round);
    }
}

// As HIP documents it. ROCm 7.2 itself may return earlier.
CASE(asynchronous_copies_treat_a_heap_block_as_pageable) {
    int *a = counted();
    expect_copies_to_finish_before_they_return(a);
    EXPECT_OK(hipDeviceReset());
    expect_copies_to_finish_before_they_return(a);
    EXPECT_OK(hipSetDevice(1));
    gpu::run(count_up, gpu::device(N), N);
    expect_copies_to_finish_before_they_return(a);
}

CASE(device_reset_spares_the_heap_blocks_that_another_thread_allocates) {
    free(counted());
    std::atomic<bool> done{false};
    std::thread allocator([&] {
        while (!done) {
            auto *a = static_cast<volatile int *>(__libc_memalign(16, LARGE * sizeof(int)));
            for (size_t i = 0; i < LARGE; i += 1024) a[i] = i;
            for (size_t i = 0; i < LARGE; i += 1024) EXPECT_EQ(a[i], int(i));
            free(const_cast<int *>(a));
        }
    });
    for (int round = 0; round < 10; round++) {
        EXPECT_OK(hipDeviceReset());
        usleep(2000);
    }
    done = true;
    allocator.join();
    EXPECT_EQ(counted()[9], 9);
}

CASE(heap_blocks_stay_with_the_c_library_under_rewrite) { small_heap_block_leads_a_kernel_to_a_large_one(); }
