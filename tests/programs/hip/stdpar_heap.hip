// A program whose every allocation is managed, as under C++ stdpar.

#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <mutex>
#include <numeric>
#include <thread>

#include "../cases/main.cpp"
#include "../shim/runtime.hip"
#include "stdpar.h"

template <class T> using Vector = std::vector<T, stdpar::Allocator<T>>;

// Lives in the pool, so the pool holds a mutex, a path and the addresses of large arrays.
struct Model {
    std::mutex mutex;
    long steps = 0;
    Vector<char> path = Vector<char>(64);
    Vector<int> input = Vector<int>(N), output = Vector<int>(N);
};

// Allocated before main, and freed after it.
static Vector<int> early(N, 2);

CASE(program_whose_whole_heap_is_managed_keeps_its_arrays_mirrored) {
    constexpr int THREADS = 4, STEPS = 20'000, ROUNDS = 10;
    Model *model = new (stdpar::malloc(sizeof(Model))) Model;
    std::iota(model->input.begin(), model->input.end(), 0);
    std::strcpy(model->path.data(), "/dev/zero");

    // These wait for the mutex and open the path, both by system calls, while kernels run.
    std::vector<std::jthread> threads;
    while (threads.size() < THREADS) {
        threads.emplace_back([model] {
            for (int step = 0; step < STEPS; step++) {
                std::lock_guard held(model->mutex);
                if (model->steps++ % 1000 == 0)
                    EXPECT_OK(close(open(model->path.data(), O_RDONLY)));
            }
        });
    }
    for (int round = 0; round < ROUNDS; round++) {
        gpu::run(apply, scaling(model->output.data(), 3, model->input.data()), N);
        gpu::run(apply, scaling(early.data(), 2, early.data()), N);
        stdpar::free(stdpar::malloc(100 + round));
    }
    threads.clear();

    EXPECT_EQ(model->steps, THREADS * STEPS);
    EXPECT_EACH(model->output, N, 3 * i);
    EXPECT_EACH(early, N, 2 << ROUNDS);
    // The header is read back from an array that a kernel has just used.
    gpu::run(apply, scaling(model->input.data(), 1, model->output.data()), N);
    int *input = model->input.data();
    model->~Model();
    stdpar::free(model);
    EXPECT(!gpu::attributes(input).managed);
    stdpar::free(strdup("from the C library's own heap"));
}
