// Cases that do something, wait for the agent to be injected, and continue. The argument names one.

#include <csignal>
#include <dlfcn.h>
#include <fcntl.h>
#include <fstream>
#include <sys/wait.h>
#include <unistd.h>

#include "../cases/case.h"
#include "busy.h"
#include "wait.h"

CASE(busy) { keep_busy(true); }

// For a real GPU, where managed memory may be allocated only under the agent.
CASE(busy_on_device_memory) { keep_busy(false); }

CASE(earlier_and_new_arrays_work_together) {
    int *earlier = host_counted();
    gpu::launch(nullptr, add_late, earlier, N, 100);
    await_injection();
    int *later = gpu::managed(N);
    gpu::run(assign, later, earlier, N);
    gpu::run(add, earlier + 1, N - 1, 2);
    EXPECT_EACH(later, N, i + 1);
    EXPECT_EACH(earlier, N, i ? i + 3 : 1);
    EXPECT_OK(gpu::release(earlier));
}

CASE(earlier_struct_points_to_a_new_array) {
    Span *span = gpu::managed<Span>(1);
    await_injection();
    *span = {host_counted(), N};
    gpu::run(add_through, span, 5);
    EXPECT_EACH(span->start, N, i + 5);
}

CASE(capture_in_progress_stays_intact) {
    gpu::Stream captured = gpu::create_stream(Blocking::No);
    gpu::Stream other = gpu::create_stream(Blocking::No);
    int *earlier = gpu::device(N);
    gpu::run(count_up, earlier, N);
    gpu::run(add, earlier, N, 0);
    gpu::begin_capture(captured);
    gpu::launch(captured, add, earlier, N, 1);
    await_injection();
    int *later = host_counted();
    gpu::launch(captured, add, later, N, 1);
    gpu::launch(other, add, later, N, 10);
    gpu::launch(gpu::end_capture(captured, 2), other);
    gpu::synchronize(other);
    EXPECT_ON_BOTH_SIDES(later, N, i + 11);
    std::vector<int> seen = seen_by_kernel(earlier, N);
    EXPECT_EACH(seen, N, i + 1);
}

CASE(earlier_graph_reaches_a_new_array) {
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    Span *span = gpu::managed<Span>(1);
    gpu::run(add_through, span, 0);
    gpu::begin_capture(stream);
    gpu::launch(stream, add_through, span, 5);
    gpu::Graph graph = gpu::end_capture(stream, 1);
    await_injection();
    *span = {device_counted(), N};
    gpu::launch(graph, stream);
    gpu::synchronize(stream);
    EXPECT_EACH(span->start, N, i + 5);
}

// `write` and `fwrite` are bound before the injection, and the others after.
CASE(files_move_closed_blocks) {
    FILE *file = std::tmpfile();
    int fd = fileno(file);
    EXPECT_OK(write(fd, "", 0) + std::fwrite("", 1, getpid() < 0, file));
    await_injection();
    int *a = device_counted(), *b = gpu::managed(N);
    EXPECT_EQ(write(fd, a, BYTES), BYTES);
    gpu::run(add, b, N, 1);
    EXPECT_EQ(pread(fd, b, BYTES, 0), BYTES);
    EXPECT_ON_BOTH_SIDES(b, N, i);
    gpu::run(add, a, N, 1);
    std::rewind(file);
    EXPECT_EQ(std::fwrite(a, 1, BYTES, file), BYTES);
    std::rewind(file);
    gpu::run(add, b, N, 1);
    EXPECT_EQ(std::fread(b, 1, BYTES, file), BYTES);
    EXPECT_ON_BOTH_SIDES(b, N, i + 1);
}

CASE(library_loaded_later_moves_closed_blocks) {
    await_injection();
    int *a = device_counted();
    void *library = dlopen("./writer", RTLD_LAZY);
    EXPECT(library);
    auto write_all = reinterpret_cast<long (*)(int, const void *, size_t)>(dlsym(library, "put"));
    EXPECT_EQ(write_all(fileno(std::tmpfile()), a, BYTES), BYTES);
}

CASE(own_handler_gets_no_fault_of_a_mirror) {
    await_injection();
    int *a = device_counted();
    struct sigaction action = {};
    action.sa_handler = [](int) { _exit(9); };
    EXPECT_OK(sigaction(SIGSEGV, &action, nullptr));
    EXPECT_EACH(a, N, i);
}

CASE(no_descriptor_is_left) {
    auto open_descriptors = [] {
        int count = 0;
        for (int fd = 0; fd < 1024; fd++) count += fcntl(fd, F_GETFD) >= 0;
        return count;
    };
    int before = open_descriptors();
    await_injection();
    EXPECT_EQ(open_descriptors(), before);
    EXPECT(!dlerror());
}

CASE(forked_child_has_no_share_in_the_status) {
    auto has_block = [] {
        std::ifstream maps("/proc/self/maps");
        return std::string(std::istreambuf_iterator<char>(maps), {}).find("utpx-status") !=
               std::string::npos;
    };
    await_injection();
    int status;
    if (!fork()) _exit(has_block());
    EXPECT(wait(&status) > 0 && status == 0 && has_block());
}

CASE(agent_stops_the_program) {
    await_injection();
    device_counted();
    reinterpret_cast<void (*)()>(dlsym(RTLD_DEFAULT, "MPI_Wait"))();
}

#ifdef __HIP__
CASE(earlier_module_reaches_a_new_array) {
    hipModule_t module;
    hipFunction_t function;
    EXPECT_OK(hipModuleLoad(&module, "common.hsaco"));
    EXPECT_OK(hipModuleGetFunction(&function, module, "add"));
    await_injection();
    int *a = device_counted(), amount = 3;
    size_t count = N;
    void *params[] = {&a, &count, &amount};
    EXPECT_OK(hipModuleLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, params, nullptr));
    gpu::synchronize();
    EXPECT_EACH(a, N, i + 3);
}
#endif

int main(int, char **argv) {
    gpu::use_device(0);
    all_cases().at(argv[1])();
    say("right");
}
