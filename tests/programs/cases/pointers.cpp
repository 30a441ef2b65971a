// Pointers reach their data in every form, and nothing else is mistaken for a pointer.

#include <bit>
#include <cstring>

#include "case.h"

CASE(end_pointer_belongs_to_its_own_allocation) {
    // Sizes that leave an allocator no reason to pad.
    for (size_t bytes : {64 << 10, 2 << 20}) {
        size_t count = bytes / sizeof(int);
        int *arrays[] = {gpu::managed(count), gpu::managed(count), gpu::managed(count)};
        int *length = gpu::managed(N), mark = 0;
        for (int *a : arrays) a[0] = a[count - 1] = ++mark;
        for (int *a : arrays) {
            gpu::run(measure, length, a, a + count);
            EXPECT_EQ(*length, count);
        }
    }
}

CASE(pointers_in_a_packed_struct_reach_the_data) {
    int *a = host_counted(), *b = gpu::managed(N);
    gpu::run(add_packed, Packed{1, a, 20, b}, N);
    EXPECT_EACH(b, N, i + 21);
}

CASE(pointers_in_lambda_captures_reach_the_data) {
    int *a = host_counted(), *b = gpu::managed(N);
    gpu::run(apply, scaling(b, 3, a), N);
    EXPECT_EACH(b, N, 3 * i);
}

CASE(pointers_in_an_argument_buffer_reach_the_data) {
    int *a = host_counted(), *b = gpu::managed(N);
    struct {
        int *dst, *src;
        size_t count;
    } buffer{b, a + 1, N - 1};
    gpu::launch_packed((const void *)assign, &buffer, sizeof buffer);
    gpu::synchronize();
    EXPECT(buffer.dst == b && buffer.src == a + 1);
    EXPECT_EACH(b, N - 1, i + 1);
}

CASE(kept_pointer_sees_later_host_writes) {
    int *a = host_counted();
    gpu::run(keep, a + N / 2);
    for (int value : {21, 50}) {
        a[N / 2] = value;
        gpu::run(double_first_of_kept);
        EXPECT_EQ(a[N / 2], 2 * value);
    }
}

CASE(arguments_that_are_not_pointers_are_unchanged) {
    Scalars *out = gpu::managed<Scalars>(N);
    const uint64_t patterns[] = {
        0, 1, ~0ull, 1ull << 32, 1ull << 40, 1ull << 46, 1ull << 47, 1'000'000'000'000,
        0x0000'0400'0000'0400, 0x7fff'ffff'ffff, std::bit_cast<uint64_t>(0.4),
    };
    for (uint64_t bits : patterns) {
        Padded padded;
        std::memset(&padded, 0xab, sizeof padded);
        padded.tag = 'x';
        padded.ratio = 1.5;
        padded.count = -3;
        uint32_t low = uint32_t(bits), high = uint32_t(bits >> 32);
        gpu::run(echo, out, bits, low, high, std::bit_cast<double>(bits), padded);
        EXPECT_EQ(out->wide, bits);
        EXPECT(out->low == low && out->high == high);
        EXPECT_EQ(std::bit_cast<uint64_t>(out->real), bits);
        EXPECT(out->padded.tag == 'x' && out->padded.ratio == 1.5 && out->padded.count == -3);
    }
}

// Passes `n` in a structure whose padding holds the top half of `decoy`, as a stack slot does that
// last held that pointer. `n` and the padding together then look like an address.
template <class T> static void expect_unchanged_beside(const void *decoy, T n, int *out) {
    Counted<T> counted;
    std::memcpy(&counted, &decoy, sizeof decoy);
    std::memcpy(&counted.n, &n, sizeof n);
    counted.out = out;
    void *params[] = {&counted};
    gpu::launch_with(gpu::Form::Plain, nullptr, (const void *)store_count, params);
    gpu::synchronize();
    EXPECT_EQ(*out, std::bit_cast<int>(n));
}

static void expect_counts_unchanged_beside(const void *decoy, int *out) {
    for (int n : {0, 1, 100, 4096, int(N), 1 << 20, 1'000'000, 1 << 30, -1})
        expect_unchanged_beside(decoy, n, out);
    for (float x : {0.4f, 1.0f, -2.5f, 1e-3f}) expect_unchanged_beside(decoy, x, out);
}

CASE(count_beside_padding_that_holds_half_an_address_is_unchanged) {
    int *out = gpu::managed(N), *a = device_counted();
    for (int *decoy : {out, a}) expect_counts_unchanged_beside(decoy, out);
}

// Whatever `n` is, it and the top half of some address in this array make an address in the array.
CASE(count_beside_half_an_address_in_a_huge_array_is_unchanged) {
    constexpr size_t GIB = 1 << 30, SIZE = 4 * GIB + BYTES;
    int *out = gpu::managed(N);
    char *huge = gpu::managed<char>(SIZE);
    huge[0] = huge[SIZE - 1] = 1;
    for (char *decoy : {huge, huge + 2 * GIB, huge + SIZE - 1})
        expect_counts_unchanged_beside(decoy, out);
}

CASE(only_managed_memory_is_reported_as_managed) {
    for (int *a : {host_counted(), device_counted()}) {
        gpu::Attributes found = gpu::attributes(a + 5);
        EXPECT(found.managed);
        EXPECT_EQ(found.host_pointer, a + 5);
        EXPECT_EQ(found.device_pointer, a + 5);
        EXPECT_EQ(a[5], 5);
    }
    std::vector<int> heap(N);
    int *on_device = gpu::device(N);
    EXPECT(!gpu::attributes(heap.data() + 5).managed);
    EXPECT(!gpu::attributes(gpu::pinned(N) + 5).managed);
    EXPECT(!gpu::attributes(on_device + 5).managed);
    EXPECT_EQ(gpu::attributes(on_device + 5).device_pointer, on_device + 5);
}

// A managed structure that holds what a program passes to the GPU API.
struct State {
    int touched;
    void *managed, *on_device, *pinned;
    int *array;
    size_t count;
    int amount;
    void *params[3];
};

CASE(outputs_may_lie_in_an_inaccessible_block) {
    State *state = gpu::managed<State>(1000);
    gpu::run(add, &state->touched, 1, 1);
    EXPECT_OK(gpu::allocate_device(&state->on_device, BYTES));
    gpu::run(add, &state->touched, 1, 1);
    EXPECT_OK(gpu::allocate_pinned(&state->pinned, BYTES));
    gpu::run(add, &state->touched, 1, 1);
    EXPECT_OK(gpu::allocate_managed(&state->managed, BYTES));
    gpu::run(add, &state->touched, 1, 1);
    EXPECT_EQ(state->touched, 4);
    for (void *output : {state->managed, state->on_device, state->pinned}) {
        gpu::run(count_up, static_cast<int *>(output), N);
        EXPECT_EQ(seen_by_kernel(static_cast<int *>(output), N).back(), N - 1);
    }
}

CASE(argument_arrays_may_lie_in_an_inaccessible_block) {
    State *state = gpu::managed<State>(1000);
    int *a = state->array = host_counted();
    state->count = N;
    state->params[0] = &state->array;
    state->params[1] = &state->count;
    state->params[2] = &state->amount;
    for (gpu::Form form : {gpu::Form::Plain, gpu::Form::Extended, gpu::Form::Cooperative}) {
        gpu::run(add, &state->amount, 1, 1);
        gpu::launch_with(form, nullptr, (const void *)add, state->params);
        gpu::synchronize();
    }
    EXPECT_EACH(a, N, i + 1 + 2 + 3);
}
