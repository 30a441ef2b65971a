// The host, kernels, copies and memsets all see each other's writes.

#include <algorithm>
#include <barrier>
#include <cstring>
#include <thread>

#include "case.h"

// Where an array's newest values are when an operation starts.
static int *(*const STARTS[])(size_t) = {host_counted, device_counted};

CASE(interior_pointer_keeps_its_offset) {
    int *a = host_counted();
    EXPECT_EQ(seen_by_kernel(a + 100, 1)[0], 100);
    EXPECT_EQ(seen_by_kernel(a + N - 1, 1)[0], N - 1);
}

CASE(host_write_between_launches_reaches_the_kernel) {
    int *a = host_counted();
    gpu::run(add, a, N, 1);
    a[0] = 7;
    EXPECT_ON_BOTH_SIDES(a, N, i == 0 ? 7 : i + 1);
}

CASE(host_reads_each_launch_s_result) {
    int *a = gpu::managed(N);
    for (int round = 1; round <= 2; round++) {
        gpu::run(add, a, N, 1);
        EXPECT_EACH(a, N, round);
    }
}

CASE(launch_leaves_the_caller_s_arguments_alone) {
    int *a = host_counted();
    Span span{a, N};
    int amount = 3;
    void *params[] = {&span, &amount};
    gpu::launch_with(gpu::Form::Plain, nullptr, (const void *)add_to_span, params);
    gpu::synchronize();
    EXPECT(span.start == a && span.count == N && amount == 3);
    EXPECT(params[0] == &span && params[1] == &amount);
    EXPECT_EACH(a, N, i + 3);
}

CASE(copy_out_before_any_launch_gives_the_host_s_data) {
    for (Direction direction : {Direction::Any, Direction::ToHost}) {
        std::vector<int> out(N);
        gpu::copy(out.data(), host_counted(), BYTES, direction);
        EXPECT_EACH(out, N, i);
    }
    for (Direction direction : {Direction::Any, Direction::ToDevice, Direction::OnDevice}) {
        int *on_device = gpu::device(N);
        gpu::copy(on_device, host_counted(), BYTES, direction);
        std::vector<int> out = seen_by_kernel(on_device, N);
        EXPECT_EACH(out, N, i);
    }
}

CASE(copy_out_sees_a_host_write_after_a_launch) {
    for (Direction direction : {Direction::Any, Direction::ToHost}) {
        int *a = device_counted();
        a[0] = 7;
        std::vector<int> out(N);
        gpu::copy(out.data(), a, BYTES, direction);
        EXPECT_EACH(out, N, i == 0 ? 7 : i);
    }
}

CASE(small_copy_in_keeps_the_rest) {
    const int patch[] = {-1, -1, -1, -1};
    for (auto counted : STARTS) {
        for (Direction direction : {Direction::Any, Direction::ToDevice}) {
            int *a = counted(N);
            gpu::copy(a + N / 2, patch, sizeof patch, direction);
            EXPECT_ON_BOTH_SIDES(a, N, within(i, N / 2, 4) ? -1 : int(i));
        }
    }
}

CASE(partial_memset_keeps_the_rest) {
    for (auto counted : STARTS) {
        int *a = counted(N);
        gpu::memset(a, 1, N / 3 * sizeof(int));
        EXPECT_ON_BOTH_SIDES(a, N, i < N / 3 ? repeated(1) : int(i));
    }
}

CASE(memsets_of_less_than_a_word_set_just_their_bytes) {
    int *a = device_counted();
    std::vector<int> expected(N);
    for (size_t i = 0; i < N; i++) expected[i] = int(i);
    size_t start = 0;
    for (size_t offset = 0; offset < 8; offset++) {
        for (size_t bytes = 1; bytes < 8; bytes++, start += 32) {
            gpu::memset(reinterpret_cast<char *>(a) + start + offset, 0x5a, bytes);
            std::fill_n(reinterpret_cast<char *>(expected.data()) + start + offset, bytes, 0x5a);
        }
    }
    EXPECT_ON_BOTH_SIDES(a, N, expected[i]);
}

CASE(kernel_sees_a_memset) {
    for (auto counted : STARTS) {
        int *a = counted(N);
        gpu::memset(a, 0, BYTES);
        gpu::run(add, a, N, 5);
        EXPECT_EACH(a, N, 5);
    }
}

CASE(memset_from_an_interior_pointer_sets_just_that_range) {
    for (auto counted : STARTS) {
        for (size_t count : {size_t(2), N / 2}) {
            int *a = counted(N);
            gpu::memset(a + 3, 2, count * sizeof(int));
            EXPECT_ON_BOTH_SIDES(a, N, within(i, 3, count) ? repeated(2) : int(i));
        }
    }
}

CASE(copy_between_managed_arrays_makes_them_equal) {
    for (auto counted : STARTS) {
        for (auto overwritten : STARTS) {
            int *a = counted(N), *b = overwritten(N);
            a[N / 2] = -1;
            b[5] = -2;
            gpu::copy(b, a, BYTES, Direction::OnDevice);
            EXPECT_ON_BOTH_SIDES(b, N, i == N / 2 ? -1 : int(i));
            EXPECT_EQ(std::memcmp(a, b, BYTES), 0);
        }
    }
}

CASE(eight_threads_read_fresh_data_after_a_kernel) {
    constexpr int READERS = 8, ROUNDS = 10;
    int *a = host_counted();
    std::barrier step(READERS + 1);
    std::vector<std::jthread> readers;
    for (int reader = 0; reader < READERS; reader++) {
        // Readers go in pairs: the two of a pair race for the same blocks.
        readers.emplace_back([&, first = N / READERS * (reader & ~1)] {
            for (int round = 1; round <= ROUNDS; round++) {
                step.arrive_and_wait();
                EXPECT_EACH(a + first, N - first, first + i + round);
                EXPECT_EACH(a, first, i + round);
                step.arrive_and_wait();
            }
        });
    }
    for (int round = 1; round <= ROUNDS; round++) {
        gpu::run(add, a, N, 1);
        step.arrive_and_wait();
        step.arrive_and_wait();
    }
}

// The usual array as slices of 20 rows of 512 elements, and a box inside it.
constexpr size_t ROW = 512, ROWS = 20, CORNER = ROW * (ROWS + 2) + 7, WIDTH = 100;

static gpu::Pitched from_corner(int *array) { return {array + CORNER, ROW * sizeof(int), ROWS}; }

static bool in_rows(size_t i, size_t rows) {
    return within(i, CORNER, rows * ROW) && (i - CORNER) % ROW < WIDTH;
}

constexpr gpu::Box PLANE{WIDTH * sizeof(int), 300, 1};

CASE(memsets_in_2d_touch_only_their_rows) {
    for (int *a : {host_counted(), device_counted()}) {
        gpu::memset_2d(from_corner(a), 3, PLANE);
        EXPECT_ON_BOTH_SIDES(a, N, in_rows(i, PLANE.rows) ? repeated(3) : int(i));
    }
}

CASE(copies_in_2d_touch_only_their_rows) {
    for (gpu::Stream stream : {gpu::Stream(), gpu::create_stream(Blocking::No)}) {
        int *a = host_counted(), *b = device_counted();
        std::vector<int> out(N, -1);
        gpu::run(add, a, N, 3);
        gpu::copy_2d(from_corner(b), from_corner(a), PLANE, stream);
        gpu::copy_2d(from_corner(out.data()), from_corner(b), PLANE, stream);
        gpu::synchronize();
        EXPECT_EACH(out, N, in_rows(i, PLANE.rows) ? int(i) + 3 : -1);
        EXPECT_ON_BOTH_SIDES(b, N, in_rows(i, PLANE.rows) ? i + 3 : i);
    }
}

CASE(copies_in_3d_touch_only_their_box) {
    constexpr gpu::Box BOX{WIDTH * sizeof(int), 5, 15};
    auto in_box = [&](size_t i) {
        return in_rows(i, BOX.slices * ROWS) && (i - CORNER) / ROW % ROWS < BOX.rows;
    };
    for (gpu::Stream stream : {gpu::Stream(), gpu::create_stream(Blocking::No)}) {
        int *a = device_counted(), *b = host_counted();
        std::vector<int> in(N, -1);
        gpu::copy_3d(from_corner(a), from_corner(in.data()), BOX, stream);
        gpu::copy_3d(from_corner(b), from_corner(a), BOX, stream);
        gpu::synchronize();
        EXPECT_ON_BOTH_SIDES(a, N, in_box(i) ? -1 : int(i));
        EXPECT_ON_BOTH_SIDES(b, N, in_box(i) ? -1 : int(i));
    }
}
