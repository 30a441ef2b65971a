// The program changes the mappings of its managed memory.

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <atomic>
#include <cstring>

#include "system.h"

namespace mappings {

constexpr int READ_WRITE = PROT_READ | PROT_WRITE;
// Three granules and a bit, in whole pages.
constexpr size_t COUNT = 1600 * PAGE_INTS;

inline sigjmp_buf after_fault;

// Whether the access is refused with a SIGSEGV that the program's handler gets.
template <class Access> bool faults(Access access) {
    signal(SIGSEGV, [](int) { siglongjmp(after_fault, 1); });
    volatile bool faulted = true;
    if (!sigsetjmp(after_fault, 1)) {
        access();
        faulted = false;
    }
    signal(SIGSEGV, SIG_DFL);
    return faulted;
}

inline bool is_readable(volatile int *at) {
    return !faults([at] { [[maybe_unused]] int value = *at; });
}

inline bool is_writable(volatile int *at) {
    return !faults([at] {
        int value = *at;
        *at = value;
    });
}

// Demotes an array by passing it as a thread's stack.
inline void demote(int *array) {
    pthread_attr_t attributes;
    EXPECT(pthread_attr_init(&attributes) == 0 &&
           pthread_attr_setstack(&attributes, array, 1 << 20) == 0);
}

inline size_t resident_bytes() {
    std::ifstream file("/proc/self/smaps_rollup");
    size_t kib = 0;
    for (std::string word; file >> word && word != "Pss:";) {}
    EXPECT(file >> kib);
    return kib << 10;
}

CASE(protected_pages_show_a_kernel_s_results_and_stay_protected) {
    int *a = device_counted(COUNT), *copy = gpu::managed(COUNT);
    a[PAGE_INTS] = PAGE_INTS;
    EXPECT_OK(mprotect(a, COUNT * sizeof(int), PROT_READ));
    for (int round = 0; round < 2; round++) {
        EXPECT(!is_writable(a) && !is_writable(a + PAGE_INTS) && !is_writable(a + COUNT - 1));
        EXPECT_EACH(a, COUNT, i);
        gpu::run(assign, copy, a, COUNT);
    }
    EXPECT_OK(syscall(SYS_mprotect, a, COUNT * sizeof(int), READ_WRITE));
    a[5] = -1;
    EXPECT_ON_BOTH_SIDES(a, COUNT, i == 5 ? -1 : int(i));
    EXPECT_EACH(copy, COUNT, i);
}

CASE(guard_page_outlasts_launches_and_a_demotion) {
    constexpr size_t GUARD = 700 * PAGE_INTS;
    int *a = host_counted(COUNT), *behind = a + GUARD + PAGE_INTS;
    EXPECT_OK(mprotect(a + GUARD, PAGE_BYTES, PROT_NONE));
    for (int round = 1; round <= 3; round++) {
        if (round == 3) demote(a);
        gpu::run(add, a, GUARD, 2);
        gpu::run(add, behind, a + COUNT - behind, 2);
        for (size_t i = 0; i < COUNT; i++)
            if (!within(i, GUARD, PAGE_INTS)) EXPECT_EQ(--a[i], i + round);
        EXPECT(!is_readable(a + GUARD));
    }
    EXPECT_OK(mprotect(a + GUARD, PAGE_BYTES, READ_WRITE));
    EXPECT_EQ(a[GUARD], GUARD);
}

#ifndef __HIP__
CASE(system_calls_stop_at_a_guard_page) {
    int *a = device_counted(COUNT), file = counted_file(COUNT, 9), ends[2];
    fcntl(file, F_SETFL, 0);
    EXPECT(pipe(ends) == 0 && mprotect(a + 2 * PAGE_INTS, PAGE_BYTES, PROT_NONE) == 0);
    EXPECT_EQ(pread(file, a, 9 * PAGE_BYTES, 0), 2 * PAGE_BYTES);
    EXPECT(write(ends[1], a + 2 * PAGE_INTS, 1) == -1 && errno == EFAULT);
    EXPECT_ON_BOTH_SIDES(a, 2 * PAGE_INTS, i + 9);
}

// As a checkpointing library does.
CASE(handler_copies_a_page_at_its_first_write) {
    static int *a = device_counted(COUNT), before;
    EXPECT_OK(mprotect(a, COUNT * sizeof(int), PROT_READ));
    signal(SIGSEGV, [](int) {
        before = a[70'000];
        mprotect(a, COUNT * sizeof(int), READ_WRITE);
    });
    *static_cast<volatile int *>(a + 70'000) = -1;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    EXPECT_EQ(before, 70'000);
    EXPECT_ON_BOTH_SIDES(a, COUNT, i == 70'000 ? -1 : int(i));
}
#endif

CASE(protection_ends_with_its_allocation) {
    int *neighbour = device_counted(PAGE_INTS);
    for (size_t count : {4 * PAGE_INTS, COUNT}) {
        int *a = device_counted(count);
        EXPECT_OK(mprotect(a + PAGE_INTS, PAGE_BYTES, PROT_NONE));
        EXPECT_OK(gpu::release(a));
        a = host_counted(count);
        gpu::run(add, a, count, 1);
        EXPECT_EACH(a, count, i + 1);
    }
    EXPECT_EACH(neighbour, PAGE_INTS, i);
}

CASE(demoted_array_is_freed_and_its_address_reused) {
    int *a = device_counted(COUNT);
    demote(a);
    EXPECT_ON_BOTH_SIDES(a, COUNT, i);
    EXPECT_OK(gpu::release(a));
    a = host_counted(COUNT);
    gpu::run(add, a, COUNT, 1);
    EXPECT_EACH(a, COUNT, i + 1);
}

CASE(code_runs_from_managed_memory) {
    int *a = gpu::managed(COUNT);
    // mov al, 42; ret
    gpu::run(add, a, 1, 0xc32ab0);
    EXPECT_OK(mprotect(a, PAGE_BYTES, PROT_READ | PROT_EXEC));
    gpu::run(add, a + PAGE_INTS, 1, 1);
    EXPECT_EQ(reinterpret_cast<char (*)()>(a)(), 42);
    EXPECT_EQ(a[PAGE_INTS], 1);
}

CASE(discarded_pages_read_as_zeros_on_both_sides) {
    constexpr size_t FIRST = 3 * PAGE_INTS, LEN = 1100 * PAGE_INTS, LEN_BYTES = LEN * sizeof(int);
    constexpr int FRESH = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    void (*const variants[])(int *) = {
        [](int *at) { EXPECT_OK(madvise(at, LEN_BYTES, MADV_DONTNEED)); },
        [](int *at) { EXPECT_OK(syscall(SYS_madvise, at, LEN_BYTES - 1, MADV_DONTNEED)); },
        [](int *at) {
            EXPECT(mmap(at, LEN_BYTES, PROT_NONE, FRESH, -1, 0) == at && !is_readable(at));
            EXPECT_OK(mprotect(at, LEN_BYTES, READ_WRITE));
        },
        [](int *at) {
            EXPECT_OK(munmap(at, LEN_BYTES));
            EXPECT(mmap(at, LEN_BYTES, READ_WRITE, FRESH, -1, 0) == at);
        },
    };
    for (auto discard : variants) {
        // Before any launch, then on the device, then read back.
        for (int stage = 0; stage < 3; stage++) {
            int *a = host_counted(COUNT);
            if (stage > 0) gpu::run(add, a, 1, 0);
            if (stage > 1) EXPECT_EACH(a, COUNT, i);
            discard(a + FIRST);
            a[FIRST + LEN / 2] = 7;
            auto expected = [](size_t i) {
                return i == FIRST + LEN / 2 ? 7 : within(i, FIRST, LEN) ? 0 : i;
            };
            EXPECT_ON_BOTH_SIDES(a, COUNT, expected(i));
            EXPECT_OK(gpu::release(a));
        }
    }
}

#ifndef __HIP__
CASE(discarded_pages_give_their_memory_back) {
    constexpr size_t LARGE = 64 << 20;
    EXPECT_EQ(device_counted()[1], 1);
    char *pool = gpu::managed<char>(LARGE);
    std::memset(pool, 1, LARGE);
    size_t before = resident_bytes();
    EXPECT_OK(madvise(pool, LARGE, MADV_DONTNEED));
    EXPECT(resident_bytes() < before - LARGE / 2 && pool[LARGE / 2] == 0);
}
#endif

CASE(split_mappings_still_fault_and_become_accessible) {
    constexpr unsigned long PREFERRED = 1, FIRST_NODE = 1;
    int *a = host_counted(COUNT);
    for (int round = 1; round <= 2; round++) {
        int *part = a + round * 333 * PAGE_INTS;
        EXPECT_OK(posix_madvise(part + 7 * PAGE_INTS, 5 * PAGE_BYTES, POSIX_MADV_RANDOM));
        EXPECT_OK(madvise(part, 2 * PAGE_BYTES, MADV_DONTFORK));
        // Linux without NUMA refuses this.
        syscall(SYS_mbind, part + 20 * PAGE_INTS, 600 * PAGE_BYTES, PREFERRED, &FIRST_NODE, 2, 0);
        gpu::run(add, a, COUNT, 2);
        EXPECT_EACH(a, COUNT, i + round + 1);
        for (size_t i = 0; i < COUNT; i++) a[i]--;
    }
    EXPECT(madvise(a, PAGE_BYTES, 999) == -1 && errno == EINVAL);
    EXPECT_ON_BOTH_SIDES(a, COUNT, i + 2);
}

CASE(locked_pages_keep_up_with_kernels) {
    constexpr size_t LEN = 40'000;
    int *a = device_counted(COUNT);
    EXPECT_OK(mlock(a + 5000, LEN));
    gpu::run(add, a, COUNT, 1);
    EXPECT_EACH(a, COUNT, i + 1);
    a[5000] = 0;
    EXPECT_OK(munlock(a + 5000, LEN));
    EXPECT_ON_BOTH_SIDES(a, COUNT, i == 5000 ? 0 : i + 1);
}

CASE(file_that_is_mapped_over_an_array_reaches_kernels) {
    constexpr size_t FIRST = 9 * PAGE_INTS, LEN = 30 * PAGE_INTS, LEN_BYTES = LEN * sizeof(int);
    int *a = device_counted(COUNT), *part = a + FIRST, last = 0;
    int file = counted_file(LEN, 1000), shared = memfd_create("shared", 0);
    EXPECT(mmap(part, LEN_BYTES, PROT_READ, MAP_PRIVATE | MAP_FIXED, file, 0) == part);
    EXPECT_ON_BOTH_SIDES(a, COUNT, within(i, FIRST, LEN) ? i - FIRST + 1000 : i);
    EXPECT(!is_writable(part));

    EXPECT_OK(ftruncate(shared, LEN_BYTES));
    EXPECT(mmap(part, LEN_BYTES, READ_WRITE, MAP_SHARED | MAP_FIXED, shared, 0) == part);
    gpu::run(add, a, COUNT, 1);
    EXPECT(pread(shared, &last, sizeof last, LEN_BYTES - sizeof last) == sizeof last && last == 1);

    EXPECT(madvise(a, (FIRST + LEN) * sizeof(int), MADV_DONTNEED) == 0 && a[5] == 0 && *part == 1);
    for (size_t i = 0; i < FIRST; i++) a[i] = i + 1;

    constexpr int FRESH = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    EXPECT(mmap(part, LEN_BYTES, READ_WRITE, FRESH, -1, 0) == part);
    EXPECT(mmap(part, LEN_BYTES, READ_WRITE, MAP_PRIVATE | MAP_FIXED, -1, 0) == MAP_FAILED &&
           errno == EBADF);
    EXPECT_ON_BOTH_SIDES(a, COUNT, within(i, FIRST, LEN) ? 0 : i + 1);
}

} // namespace mappings
