// What the cases that make system calls share.
#pragma once

#include <aio.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <fstream>
#include <memory>

#include "case.h"

constexpr size_t PAGE_BYTES = 4096, PAGE_INTS = PAGE_BYTES / sizeof(int);

inline void forbid_core_files() {
    rlimit none{};
    EXPECT_OK(setrlimit(RLIMIT_CORE, &none));
}

// Runs `body` in a forked child, and returns its wait status.
template <class Body> int in_child(Body body) {
    pid_t child = fork();
    if (child == 0) _exit(body());
    int status = 0;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    return status;
}

inline size_t mapped_bytes() {
    size_t pages = 0;
    EXPECT(std::ifstream("/proc/self/statm") >> pages);
    return pages * PAGE_BYTES;
}

// Elsewhere the agent has put the GPU library's pinned memory, whose mappings are the library's.
inline bool is_mirror_or_native(const void *pointer) {
    constexpr uint32_t HOME_HOST = 1;
    struct {
        uint64_t id, start, size;
        uint32_t kind, home, vendor, device;
    } found{};
    auto query = (int (*)(const void *, void *, size_t))dlsym(RTLD_DEFAULT, "utpx_query");
    return !query || (query(pointer, &found, sizeof found) == 0 && found.home != HOME_HOST);
}

inline int unnamed_file() {
    char name[] = "data-XXXXXX";
    int fd = mkstemp(name);
    EXPECT(fd >= 0 && unlink(name) == 0);
    return fd;
}

// A file in which element i is i + offset. It is read by DMA, where its file system can do that.
inline int counted_file(size_t count, int offset) {
    std::vector<int> values(count);
    for (size_t i = 0; i < count; i++) values[i] = int(i) + offset;
    int fd = unnamed_file();
    EXPECT_EQ(write(fd, values.data(), count * sizeof(int)), count * sizeof(int));
    fcntl(fd, F_SETFL, O_DIRECT);
    return fd;
}

inline std::unique_ptr<aiocb> start_read(int fd, void *buffer, size_t bytes) {
    auto request = std::make_unique<aiocb>();
    request->aio_fildes = fd;
    request->aio_buf = buffer;
    request->aio_nbytes = bytes;
    EXPECT_OK(aio_read(request.get()));
    return request;
}

inline size_t finish_read(aiocb &request) {
    const aiocb *list = &request;
    while (aio_error(&request) == EINPROGRESS) aio_suspend(&list, 1, nullptr);
    return aio_return(&request);
}
