// Seeded random programs, checked against plain arrays.

#include <algorithm>
#include <numeric>
#include <optional>
#include <random>

#include "case.h"

namespace {

struct Array {
    int *managed;
    std::vector<int> model;
    std::optional<gpu::Stream> busy_in; // The stream that has unfinished work on it.
};

// Part of an array.
struct Slice {
    Array &array;
    size_t first, count;

    int *managed() const { return array.managed + first; }
    int *model() const { return array.model.data() + first; }
    size_t bytes() const { return count * sizeof(int); }
};

// The program is free of races, but waits no more than it must: the host uses one array while
// kernels run on the others.
class Program {
public:
    explicit Program(unsigned seed) : random(seed) {
        for (size_t count : {25, 1024, 17'000, 70'001, 300'000, 600'000})
            arrays.push_back({gpu::managed(count), std::vector<int>(count), {}});
    }

    void step() {
        Slice slice = any_slice();
        gpu::Stream stream = streams[below(2)];
        switch (below(16)) {
        case 0: case 1: case 2: return host_read(slice);
        case 3: case 4: case 5: return host_write(slice);
        case 6: case 7: case 8: case 9: return kernel(slice, stream);
        case 10: return memset(slice, stream);
        case 11: return copy_in(slice, stream);
        case 12: return copy_out(slice, stream);
        case 13: case 14: return copy_between(slice, any_slice(), stream);
        default: return replace(slice.array);
        }
    }

    void finish() {
        for (Array &array : arrays) {
            host_read({array, 0, array.model.size()});
            EXPECT_OK(gpu::release(array.managed));
        }
    }

private:
    std::mt19937 random;
    std::vector<Array> arrays;
    gpu::Stream streams[2] = {gpu::create_stream(Blocking::No), gpu::create_stream(Blocking::Yes)};

    size_t below(size_t limit) { return random() % limit; }

    Slice any_slice() {
        Array &array = arrays[below(arrays.size())];
        size_t first = below(4) ? below(array.model.size()) : 0, room = array.model.size() - first;
        return {array, first, 1 + below(below(2) ? room : std::min<size_t>(room, 100))};
    }

    // Hands an array to a stream, or with no stream to the host.
    static void hand_over(Array &array, std::optional<gpu::Stream> user) {
        if (array.busy_in && array.busy_in != user) gpu::synchronize(*array.busy_in);
        array.busy_in = user;
    }

    static void host_read(Slice slice) {
        hand_over(slice.array, {});
        EXPECT_EACH(slice.managed(), slice.count, slice.model()[i]);
    }

    void host_write(Slice slice) {
        hand_over(slice.array, {});
        int first = int(below(1000));
        for (int *start : {slice.managed(), slice.model()})
            std::iota(start, start + slice.count, first);
    }

    void kernel(Slice slice, gpu::Stream stream) {
        hand_over(slice.array, stream);
        int amount = 1 + int(below(100));
        gpu::launch(stream, add, slice.managed(), slice.count, amount);
        for (size_t i = 0; i < slice.count; i++) slice.model()[i] += amount;
    }

    void memset(Slice slice, gpu::Stream stream) {
        hand_over(slice.array, stream);
        int byte = int(below(64));
        gpu::memset_async(slice.managed(), byte, slice.bytes(), stream);
        std::fill_n(slice.model(), slice.count, repeated(byte));
    }

    void copy_in(Slice slice, gpu::Stream stream) {
        hand_over(slice.array, stream);
        std::iota(slice.model(), slice.model() + slice.count, -int(below(1000)));
        gpu::copy_async(slice.managed(), slice.model(), slice.bytes(), stream);
        hand_over(slice.array, {});
    }

    static void copy_out(Slice slice, gpu::Stream stream) {
        hand_over(slice.array, stream);
        std::vector<int> out(slice.count);
        gpu::copy_async(out.data(), slice.managed(), slice.bytes(), stream);
        hand_over(slice.array, {});
        EXPECT_EACH(out, slice.count, slice.model()[i]);
    }

    void copy_between(Slice dst, Slice src, gpu::Stream stream) {
        if (&dst.array == &src.array) return;
        hand_over(dst.array, stream);
        hand_over(src.array, stream);
        dst.count = std::min(dst.count, src.count);
        if (below(2)) gpu::copy_async(dst.managed(), src.managed(), dst.bytes(), stream);
        else gpu::launch(stream, assign, dst.managed(), src.managed(), dst.count);
        std::copy_n(src.model(), dst.count, dst.model());
    }

    static void replace(Array &array) {
        hand_over(array, {});
        EXPECT_OK(gpu::release(array.managed));
        array.managed = gpu::managed(array.model.size());
        std::ranges::fill(array.model, 0);
    }
};

} // namespace

CASE(random_operations_match_a_plain_array) {
    for (unsigned seed = 1; seed <= 3; seed++) {
        std::printf("seed %u\n", seed);
        std::fflush(stdout);
        Program program(seed);
        for (int step = 0; step < 600; step++) program.step();
        program.finish();
    }
}
