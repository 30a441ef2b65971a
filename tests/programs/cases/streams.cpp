// Work stays in order across streams, threads, graphs and host functions.

#include <atomic>
#include <thread>

#include "case.h"

CASE(non_blocking_streams_are_ordered_by_events) {
    int *a = host_counted(), *b = gpu::managed(N);
    gpu::Stream first = gpu::create_stream(Blocking::No), second = gpu::create_stream(Blocking::No);
    for (int round = 1; round <= 5; round++) {
        a[round] = -round;
        gpu::launch(first, add, a, N, 1);
        gpu::wait(second, gpu::record(first));
        gpu::launch(second, assign, b, a, N);
        gpu::synchronize(gpu::record(second));
        EXPECT_EQ(b[round], 1 - round);
        EXPECT_EQ(b[N - 1], N - 1 + round);
    }
}

CASE(per_thread_streams_work_side_by_side) {
    std::vector<std::jthread> threads;
    for (int amount = 1; amount <= 4; amount++) {
        threads.emplace_back([amount] {
            gpu::use_device(0);
            int *a = host_counted();
            for (int round = 1; round <= 3; round++) {
                gpu::launch(gpu::per_thread_stream(), add, a, N, amount);
                gpu::synchronize(gpu::per_thread_stream());
                EXPECT_EACH(a, N, i + round * amount);
            }
        });
    }
}

CASE(work_outlives_its_destroyed_stream) {
    int *a = host_counted();
    for (int round = 1; round <= 3; round++) {
        gpu::Stream stream = gpu::create_stream(Blocking::No);
        for (int launch = 0; launch < 10; launch++) gpu::launch(stream, add, a, N, 1);
        gpu::Event done = gpu::record(stream);
        gpu::destroy(stream);
        gpu::synchronize(done);
        EXPECT_EACH(a, N, i + 10 * round);
    }
}

CASE(asynchronous_copies_are_ordered_with_kernels) {
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    std::vector<int> pageable(N);
    for (int *host : {gpu::pinned(N), pageable.data(), gpu::managed(N)}) {
        int *a = device_counted(), *b = host_counted();
        for (size_t i = 0; i < N; i++) host[i] = 2 * int(i);
        gpu::copy_async(a, host, BYTES, stream, Direction::ToDevice);
        gpu::launch(stream, add, a, N, 1);
        gpu::copy_async(b, a, BYTES, stream, Direction::OnDevice);
        gpu::memset_async(b, 0, 10 * sizeof(int), stream);
        gpu::launch(stream, add, b, N, 1);
        gpu::copy_async(host, b, BYTES, stream, Direction::ToHost);
        gpu::synchronize(stream);
        EXPECT_EACH(host, N, i < 10 ? 1 : 2 * i + 2);
        EXPECT_EACH(a, N, 2 * i + 1);
    }
}

CASE(extended_and_cooperative_launches_reach_the_data) {
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    for (gpu::Form form : {gpu::Form::Extended, gpu::Form::Cooperative}) {
        int *a = host_counted(), amount = 4;
        size_t count = N;
        void *params[] = {&a, &count, &amount};
        gpu::launch_with(form, stream, (const void *)add, params);
        gpu::synchronize(stream);
        EXPECT_EACH(a, N, i + 4);
    }
}

CASE(graph_replays_see_host_writes_between_them) {
    int *a = host_counted(), *b = gpu::managed(N);
    gpu::Stream stream = gpu::create_stream(Blocking::Yes);
    gpu::begin_capture(stream);
    gpu::launch(stream, add, a, N, 1);
    gpu::copy_async(b, a, BYTES, stream);
    gpu::memset_async(b + 1, 0, sizeof(int), stream);
    gpu::Graph graph = gpu::end_capture(stream, 3);
    EXPECT_EACH(a, N, i);
    for (int replay = 1; replay <= 3; replay++) {
        a[0] = 100 * replay;
        gpu::launch(graph, stream);
        gpu::synchronize(stream);
        EXPECT_EACH(b, N, i == 0 ? 100 * replay + 1 : i == 1 ? 0 : i + replay);
    }
}

CASE(capture_survives_a_fault_in_another_thread) {
    for (Blocking blocking : {Blocking::Yes, Blocking::No}) {
        gpu::Stream stream = gpu::create_stream(blocking);
        int *a = host_counted(), *b = device_counted();
        gpu::launch(stream, add, b, N, 1);
        gpu::synchronize(stream);
        gpu::begin_capture(stream);
        gpu::launch(stream, add, a, N, 1);
        std::jthread([b] {
            EXPECT_EACH(b, N, i + 1);
            b[0] = 9;
        }).join();
        gpu::launch(stream, assign, a, b, 1);
        gpu::launch(gpu::end_capture(stream, 2), stream);
        gpu::synchronize(stream);
        EXPECT_EACH(a, N, i == 0 ? 9 : i + 1);
    }
}

// Queues three steps that take each element x to 2 (x + 1) + 3.
static void queue_kernel_host_kernel(gpu::Stream stream, int *a) {
    auto double_each = [](void *array) {
        for (size_t i = 0; i < N; i++) static_cast<int *>(array)[i] *= 2;
    };
    gpu::launch(stream, add, a, N, 1);
    gpu::run_on_host(stream, double_each, a);
    gpu::launch(stream, add, a, N, 3);
}

CASE(host_function_runs_between_two_kernels) {
    int *a = host_counted();
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    queue_kernel_host_kernel(stream, a);
    gpu::synchronize(stream);
    EXPECT_EACH(a, N, 2 * i + 5);
}

CASE(host_node_runs_between_two_kernels) {
    int *a = host_counted();
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    gpu::begin_capture(stream);
    queue_kernel_host_kernel(stream, a);
    gpu::launch(gpu::end_capture(stream, 3), stream);
    gpu::synchronize(stream);
    EXPECT_EACH(a, N, 2 * i + 5);
}

CASE(host_progresses_while_another_thread_launches) {
    constexpr size_t STRIDE = 4000, SMALL = 64;
    constexpr int ROUNDS = 10;
    int *a = host_counted(), *b = device_counted();
    std::atomic<int> launches = 0;
    std::jthread launcher([&](std::stop_token stop) {
        gpu::use_device(0);
        gpu::Stream stream = gpu::create_stream(Blocking::No);
        for (; !stop.stop_requested(); launches++) gpu::launch(stream, add, a, SMALL, 1);
    });
    for (int round = 0; round < ROUNDS; round++) {
        for (int before = launches; launches == before;) std::this_thread::yield();
        for (size_t i = 0; i < N; i += STRIDE) b[i]++;
    }
    launcher.request_stop();
    launcher.join();
    gpu::synchronize();
    EXPECT_EACH(a, N, i < SMALL ? i + launches : i);
    EXPECT_EACH(b, N, i % STRIDE ? i : i + ROUNDS);
}

CASE(prefetch_advice_and_attach_are_hints) {
    int *a = host_counted();
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    gpu::attach(a, stream);
    gpu::prefer(a, BYTES, gpu::Place::Device);
    gpu::prefetch(a, BYTES, gpu::Place::Device, stream);
    gpu::launch(stream, add, a, N, 1);
    gpu::prefer(a + 5, BYTES / 2, gpu::Place::Host);
    gpu::prefetch(a + 5, BYTES / 2, gpu::Place::Host, stream);
    gpu::synchronize(stream);
    EXPECT_EACH(a, N, i + 1);
}
