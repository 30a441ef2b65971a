// Seeded random programs, checked against plain byte arrays.
//
// MODEL_SEED and MODEL_OPERATIONS replace the seed and the length of a run.

#include <aio.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <numeric>
#include <optional>
#include <random>
#include <thread>

#include "case.h"
#include "system.h"

namespace {

using Bytes = std::vector<uint8_t>;

// They demote every mirror on some runtimes.
enum class HostFunctions { No, Yes };

// Large arrays are filled and scanned in huge pages, partly by the agent's own threads.
enum class Arrays { Small, Large };

struct Array {
    uint8_t *managed;
    Bytes model;
    size_t last_used; // Bugs show where one operation follows another, so most stay near here.
};

// Part of an array.
struct Slice {
    Array *array;
    size_t first, count;

    uint8_t *managed() const { return array->managed + first; }
    uint8_t *model() const { return array->model.data() + first; }
    bool overlaps(Slice other) const {
        return array == other.array && first < other.first + other.count &&
               other.first < first + count;
    }
};

void expect_same(const uint8_t *found, const uint8_t *model, size_t count) {
    if (std::equal(found, found + count, model)) return;
    EXPECT_EACH(found, count, model[i]);
    fail_at(__FILE__, __LINE__, "the number of readings that differed", 1, 0);
}

void add_to(uint8_t *bytes, size_t count, uint8_t amount) {
    for (size_t i = 0; i < count; i++) bytes[i] += amount;
}

// The program is free of races, but waits no more than it must: the host uses some bytes while
// queued work uses their neighbours.
class Program {
public:
    Program(size_t seed, HostFunctions host_functions, Arrays sizes, bool is_alone)
        : host_functions(host_functions), large(sizes == Arrays::Large), is_alone(is_alone),
          random(seed) {
        for (Array &array : arrays) allocate(array);
    }

    ~Program() { close(file); }

    void step() {
        if (below(8) == 0) current = below(ARRAYS);
        Slice slice = any_slice(arrays[current]);
        gpu::Stream stream = streams[below(std::size(streams))];
        if (below(10) == 0) return system_call(slice, stream);
        size_t choice = below(100);
        if (large && choice < 46 && below(6) == 0) slice = long_slice(*slice.array);
        if (choice < 26) host_read(slice);
        else if (choice < 46) host_write(slice);
        else if (choice == 46 && below(3) == 0) poll(slice, stream);
        else if (choice < 68) kernel(slice, stream);
        else if (choice < 76) memset(slice, stream);
        else if (choice < 83) copy_in(slice, stream);
        else if (choice < 89) copy_out(slice, stream);
        else if (choice < 97) copy_between(any_slice(arrays[below(ARRAYS)]), slice, stream);
        else if (choice < 98 && host_functions == HostFunctions::Yes) host_function(slice, stream);
        else replace(*slice.array);
    }

    void finish() {
        for (Array &array : arrays) {
            host_read(whole(array));
            EXPECT_OK(gpu::release(array.managed));
        }
    }

private:
    enum class Use { Read, Write };
    struct Queued {
        Slice slice;
        Use use;
        gpu::Stream stream;
    };
    static constexpr size_t ARRAYS = 4, BLOCK = 64 << 10, PAGE = 4096;
    static constexpr std::nullopt_t HOST = std::nullopt;

    HostFunctions host_functions;
    bool large, is_alone;
    std::mt19937_64 random;
    Array arrays[ARRAYS];
    size_t current = 0; // Several operations in a row use one array.
    std::vector<Queued> queued;
    int file = unnamed_file();
    gpu::Stream streams[4] = {nullptr, gpu::create_stream(Blocking::Yes),
                              gpu::create_stream(Blocking::No), gpu::create_stream(Blocking::No)};

    size_t below(size_t limit) { return random() % limit; }

    // Each power of two is about as likely as the next.
    size_t any_scale_below(size_t limit) {
        return below(std::min(limit, size_t(2) << below(std::bit_width(limit))));
    }

    static Slice whole(Array &array) { return {&array, 0, array.model.size()}; }

    // A slice across the end of the block that was used last, if another follows it.
    Slice across_an_edge(Array &array) {
        size_t size = array.model.size();
        size_t edge = std::min((array.last_used / BLOCK + 1) * BLOCK, size - 1);
        size_t first = edge - 1 - any_scale_below(std::min(edge, BLOCK));
        return {&array, first, edge - first + 1 + any_scale_below(std::min(size - edge, BLOCK))};
    }

    // The operations after it start near its end, where the agent is reading ahead.
    Slice long_slice(Array &array) {
        size_t size = array.model.size(), first = any_scale_below(size);
        size_t count = 1 + below(size - first);
        array.last_used = first + count - 1;
        return {&array, first, count};
    }

    // The simulator's kernels are too slow for much of a large array.
    Slice any_slice(Array &array) {
        Slice slice = slice_of_any_length(array);
        if (large) slice.count = std::min(slice.count, 2 * BLOCK);
        return slice;
    }

    Slice slice_of_any_length(Array &array) {
        size_t size = array.model.size();
        if (below(64) == 0) return whole(array);
        if (below(4) == 0) return across_an_edge(array);
        size_t near = array.last_used + (below(2) ? size : 0);
        near = near < size ? near + any_scale_below(size) : near - any_scale_below(size);
        size_t first = array.last_used = below(8) ? near % size : below(size);
        return {&array, first, 1 + any_scale_below(size - first)};
    }

    // Each side of the sizes at which the agent changes strategy.
    void allocate(Array &array) {
        constexpr size_t SIZES[] = {100, 4096, 9001, 65'536, 70'001, 280'003, 1'048'572, 1'200'001};
        size_t size = SIZES[below(std::size(SIZES))];
        if (large) size = (12 << 20) + (below(2) ? below(4 << 20) : 0);
        array = {gpu::managed<uint8_t>(size), Bytes(size), 0};
        if (large && below(2)) host_write(long_slice(array));
    }

    void wait_for(gpu::Stream stream) {
        gpu::synchronize(stream);
        std::erase_if(queued, [stream](Queued &work) { return work.stream == stream; });
    }

    // Orders a use, in a stream or on the host, after the queued work that it would race with.
    void claim(Slice slice, Use use, std::optional<gpu::Stream> user) {
        for (gpu::Stream other : streams) {
            bool races = other != user && std::ranges::any_of(queued, [&](Queued &work) {
                             bool writes = use == Use::Write || work.use == Use::Write;
                             return work.stream == other && writes && work.slice.overlaps(slice);
                         });
            if (races && user && below(4) == 0) gpu::wait(*user, gpu::record(other));
            else if (races) wait_for(other);
        }
        if (user) queued.push_back({slice, use, *user});
    }

    void host_read(Slice slice) {
        claim(slice, Use::Read, HOST);
        expect_same(slice.managed(), slice.model(), slice.count);
    }

    void host_write(Slice slice) {
        claim(slice, Use::Write, HOST);
        std::iota(slice.model(), slice.model() + slice.count, uint8_t(random()));
        std::memcpy(slice.managed(), slice.model(), slice.count);
    }

    void kernel(Slice slice, gpu::Stream stream) {
        claim(slice, Use::Write, stream);
        uint8_t amount = 1 + below(255);
        gpu::launch(stream, add_bytes, slice.managed(), slice.count, amount);
        add_to(slice.model(), slice.count, amount);
    }

    // Launch, wait and read, often enough to trigger speculative readback.
    void poll(Slice slice, gpu::Stream stream) {
        slice.count = std::min(slice.count, size_t(5000));
        bool writes = below(2);
        for (int round = 0; round < 6; round++) {
            kernel(slice, stream);
            host_read(slice);
            if (writes) host_write(slice);
        }
    }

    void host_function(Slice slice, gpu::Stream stream) {
        struct Job {
            uint8_t *managed;
            Bytes model;
        };
        auto check_and_add = [](void *data) {
            std::unique_ptr<Job> job(static_cast<Job *>(data));
            expect_same(job->managed, job->model.data(), job->model.size());
            add_to(job->managed, job->model.size(), 1);
        };
        claim(slice, Use::Write, stream);
        Bytes model(slice.model(), slice.model() + slice.count);
        gpu::run_on_host(stream, check_and_add, new Job{slice.managed(), std::move(model)});
        add_to(slice.model(), slice.count, 1);
    }

    void memset(Slice slice, gpu::Stream stream) {
        claim(slice, Use::Write, stream);
        uint8_t byte = random();
        if (stream) gpu::memset_async(slice.managed(), byte, slice.count, stream);
        else gpu::memset(slice.managed(), byte, slice.count);
        std::fill_n(slice.model(), slice.count, byte);
    }

    static void copy(void *dst, const void *src, size_t count, gpu::Stream stream) {
        if (stream) gpu::copy_async(dst, src, count, stream);
        else gpu::copy(dst, src, count);
    }

    void copy_in(Slice slice, gpu::Stream stream) {
        claim(slice, Use::Write, stream);
        std::iota(slice.model(), slice.model() + slice.count, uint8_t(random()));
        copy(slice.managed(), slice.model(), slice.count, stream);
        wait_for(stream);
    }

    void copy_out(Slice slice, gpu::Stream stream) {
        claim(slice, Use::Read, stream);
        Bytes out(slice.count);
        copy(out.data(), slice.managed(), slice.count, stream);
        wait_for(stream);
        expect_same(out.data(), slice.model(), slice.count);
    }

    void copy_between(Slice dst, Slice src, gpu::Stream stream) {
        dst.count = src.count = std::min(dst.count, src.count);
        if (dst.overlaps(src)) return kernel(dst, stream);
        claim(dst, Use::Write, stream);
        claim(src, Use::Read, stream);
        if (below(2)) copy(dst.managed(), src.managed(), dst.count, stream);
        else gpu::launch(stream, assign_bytes, dst.managed(), src.managed(), dst.count);
        std::copy_n(src.model(), dst.count, dst.model());
    }

    // The whole pages that a slice touches, if the array has any there.
    static Slice pages_of(Slice slice) {
        size_t first = slice.first / PAGE * PAGE, size = slice.array->model.size() / PAGE * PAGE;
        size_t end = std::min((slice.first + slice.count + PAGE - 1) / PAGE * PAGE, size);
        return {slice.array, first, end > first ? end - first : 0};
    }

    void system_call(Slice slice, gpu::Stream stream) {
        Slice pages = pages_of(slice);
        size_t choice = below(8);
        if (choice < 2) write_file(slice);
        else if (choice < 4 || !pages.count || !is_mirror_or_native(pages.managed()))
            read_file(slice);
        else if (choice == 4) read_file(pages, O_DIRECT);
        else if (choice == 5) discard(pages);
        else if (choice == 6) advise(pages);
        else protect(pages, stream);
    }

    void write_file(Slice slice) {
        claim(slice, Use::Read, HOST);
        Bytes written(slice.count);
        EXPECT_EQ(pwrite(file, slice.managed(), slice.count, 0), slice.count);
        EXPECT_EQ(pread(file, written.data(), slice.count, 0), slice.count);
        expect_same(written.data(), slice.model(), slice.count);
    }

    void read_file(Slice slice, int flags = 0) {
        claim(slice, Use::Write, HOST);
        std::iota(slice.model(), slice.model() + slice.count, uint8_t(random()));
        EXPECT_EQ(pwrite(file, slice.model(), slice.count, 0), slice.count);
        // Each direct read waits for the disk, so few are.
        if (below(8) == 0) fcntl(file, F_SETFL, flags);
        // Another thread's launch would demote the buffer of an asynchronous read.
        size_t choice = below(is_alone ? 3 : 2);
        if (choice == 0) EXPECT_EQ(pread(file, slice.managed(), slice.count, 0), slice.count);
        else if (choice == 1)
            EXPECT_EQ(syscall(SYS_pread64, file, slice.managed(), slice.count, 0), slice.count);
        else EXPECT_EQ(finish_read(*start_read(file, slice.managed(), slice.count)), slice.count);
        fcntl(file, F_SETFL, 0);
    }

    void discard(Slice pages) {
        claim(pages, Use::Write, HOST);
        constexpr int FRESH = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        if (below(2)) EXPECT_OK(madvise(pages.managed(), pages.count, MADV_DONTNEED));
        else
            EXPECT(mmap(pages.managed(), pages.count, PROT_READ | PROT_WRITE, FRESH, -1, 0) ==
                   pages.managed());
        std::fill_n(pages.model(), pages.count, 0);
    }

    // None of this changes a byte, so none of it waits for queued work.
    void advise(Slice pages) {
        constexpr int HINTS[] = {MADV_RANDOM, MADV_NORMAL, MADV_WILLNEED, MADV_DONTDUMP};
        int hint = HINTS[below(std::size(HINTS))];
        if (below(2)) EXPECT_OK(madvise(pages.managed(), pages.count, hint));
        else
            EXPECT_OK(
                posix_madvise(pages.managed(), pages.count, below(2) ? MADV_RANDOM : MADV_NORMAL));
    }

    // Work on another array goes on meanwhile.
    void protect(Slice pages, gpu::Stream stream) {
        claim(pages, Use::Write, HOST);
        bool is_readable = below(2);
        EXPECT_OK(mprotect(pages.managed(), pages.count, is_readable ? PROT_READ : PROT_NONE));
        if (below(2)) kernel(any_slice(arrays[(current + 1) % ARRAYS]), stream);
        if (is_readable) host_read(pages);
        EXPECT_OK(mprotect(pages.managed(), pages.count, PROT_READ | PROT_WRITE));
    }

    void replace(Array &array) {
        claim(whole(array), Use::Write, HOST);
        if (below(2)) host_read(whole(array));
        EXPECT_OK(gpu::release(array.managed));
        allocate(array);
    }
};

size_t setting(const char *name, size_t otherwise) {
    const char *text = std::getenv(name);
    return text ? std::strtoull(text, nullptr, 10) : otherwise;
}

// One program for each thread. A program moves to a new thread every round, with work still queued.
void run_programs(size_t threads, HostFunctions host_functions = HostFunctions::No,
                  Arrays sizes = Arrays::Small) {
    constexpr size_t ROUND = 250;
    size_t seed = setting("MODEL_SEED", 1);
    size_t operations = setting("MODEL_OPERATIONS", sizes == Arrays::Large ? ROUND : 2250);
    std::printf("seed %zu\n", seed);
    std::fflush(stdout);
    std::vector<std::unique_ptr<Program>> programs;
    for (size_t i = 0; i < threads; i++)
        programs.push_back(
            std::make_unique<Program>(seed * threads + i, host_functions, sizes, threads == 1));
    for (size_t done = 0; done < operations; done += threads * ROUND) {
        std::vector<std::jthread> running;
        for (auto &program : programs) {
            running.emplace_back([&program] {
                gpu::use_device(0);
                for (size_t step = 0; step < ROUND; step++) program->step();
            });
        }
    }
    for (auto &program : programs) program->finish();
}

} // namespace

CASE(random_operations_match_a_plain_array) { run_programs(1); }

CASE(random_operations_in_three_threads_match_plain_arrays) { run_programs(3); }

CASE(long_scans_among_random_operations_match_plain_arrays) {
    run_programs(1, HostFunctions::No, Arrays::Large);
}

CASE(random_operations_with_host_functions_match_plain_arrays) {
    run_programs(3, HostFunctions::Yes);
}
