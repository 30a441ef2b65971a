// libc's input and output on managed memory that a kernel has just written.

#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <functional>
#include <thread>

#include "../cases/case.h"

extern "C" {
ssize_t __read_chk(int, void *, size_t, size_t);
ssize_t __pread_chk(int, void *, size_t, off_t, size_t);
size_t __fread_chk(void *, size_t, size_t, size_t, FILE *);
size_t __fread_unlocked_chk(void *, size_t, size_t, size_t, FILE *);
ssize_t __recv_chk(int, void *, size_t, size_t, int);
ssize_t __recvfrom_chk(int, void *, size_t, size_t, int, sockaddr *, socklen_t *);
}

// More than two of the pieces in which the agent moves a file's bytes.
constexpr size_t LONG = 2'200'003, LONG_BYTES = LONG * sizeof(int);

static int scratch_file(int flags = 0) {
    int fd = open("data", O_RDWR | O_CREAT | O_TRUNC | flags, 0600);
    EXPECT(fd >= 0);
    return fd;
}

// Moves the elements to the device, unchanged, so that their host pages are protected.
static void protect_pages(void *array, size_t bytes) {
    gpu::run(add, static_cast<int *>(array), bytes / sizeof(int), 0);
}

// A UDP socket on the loopback interface, and its address.
static int bound_socket(sockaddr_in &address) {
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    address = {};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t len = sizeof address;
    EXPECT_OK(bind(fd, (sockaddr *)&address, len));
    EXPECT_OK(getsockname(fd, (sockaddr *)&address, &len));
    return fd;
}

CASE(every_file_call_moves_the_full_count_and_the_right_bytes) {
    int *a = device_counted(LONG), *b = gpu::managed(LONG), fd = scratch_file();
    FILE *file = fdopen(fd, "r+");
    auto split = [](int *array) {
        return std::vector<iovec>{{array, 5}, {nullptr, 0}, {(char *)array + 5, LONG_BYTES - 5}};
    };
    auto from = split(a), to = split(b);
    const size_t n = LONG_BYTES;
    using Call = std::function<size_t()>;
    std::pair<Call, Call> pairs[] = {
        {[&] { return write(fd, a, n); }, [&] { return read(fd, b, n); }},
        {[&] { return pwrite(fd, a, n, 9); }, [&] { return pread(fd, b, n, 9); }},
        {[&] { return pwrite64(fd, a, n, 0); }, [&] { return __read_chk(fd, b, n, n); }},
        {[&] { return writev(fd, &from[0], 3); }, [&] { return readv(fd, &to[0], 3); }},
        {[&] { return pwritev(fd, &from[0], 3, 7); }, [&] { return preadv(fd, &to[0], 3, 7); }},
        {[&] { return pwritev2(fd, &from[0], 3, -1, 0); },
         [&] { return preadv2(fd, &to[0], 3, 0, 0); }},
        {[&] { return pwritev2(fd, &from[0], 3, 3, 0); },
         [&] { return __pread_chk(fd, b, n, 3, n); }},
        {[&] { return 4 * fwrite(a, 4, LONG, file); }, [&] { return n * fread(b, n, 1, file); }},
        {[&] { return fwrite_unlocked(a, 1, n, file); },
         [&] { return __fread_unlocked_chk(b, n, 1, n, file); }},
        {[&] { return fwrite(a, 1, n, file); }, [&] { return __fread_chk(b, n, 1, n, file); }},
    };
    auto restart = [&] {
        rewind(file);
        EXPECT_OK(lseek(fd, 0, SEEK_SET));
    };
    int round = 0;
    for (auto &[put, get] : pairs) {
        gpu::run(add, a, LONG, 1);
        round++;
        restart();
        EXPECT_EQ(put(), n);
        restart();
        protect_pages(b, 4);
        EXPECT_EQ(get(), n);
        EXPECT_EACH(b, LONG, i + round);
    }
    EXPECT_ON_BOTH_SIDES(b, LONG, i + round);
}

CASE(cpp_streams_write_and_read_an_array) {
    int *a = device_counted(), *b = gpu::managed(N);
    EXPECT(std::ofstream("data").write((char *)a, BYTES).flush());
    protect_pages(b, BYTES);
    EXPECT(std::ifstream("data").read((char *)b, BYTES));
    EXPECT_ON_BOTH_SIDES(b, N, i);
}

CASE(short_reads_and_errors_leave_the_rest_alone) {
    int *a = device_counted(), fd = scratch_file(), sevens[] = {7, 7, 7};
    EXPECT_EQ(pwrite(fd, sevens, sizeof sevens, 0), 12);
    errno = EDOM;
    EXPECT_EQ(read(fd, a, BYTES), 12);
    EXPECT_EQ(read(fd, a, BYTES), 0);
    EXPECT_EQ(errno, EDOM);
    EXPECT(read(-1, a, BYTES) == -1 && errno == EBADF);
    std::vector<iovec> too_many(1025, iovec{a, 1});
    EXPECT(readv(fd, &too_many[0], 1025) == -1 && errno == EINVAL);
    protect_pages(a, BYTES);
    FILE *file = fopen("data", "r");
    EXPECT_EQ(fread(a, 8, N / 2, file), 1);
    EXPECT(feof(file) && !ferror(file));
    EXPECT_ON_BOTH_SIDES(a, N, i < 3 ? 7 : i);
}

CASE(direct_io_gets_aligned_memory) {
    const size_t count = 1 << 18, bytes = count * sizeof(int);
    int *a = device_counted(count), *b = gpu::managed(count), fd = scratch_file();
    // A file system with no direct I/O refuses this, and the transfer is then an ordinary one.
    fcntl(fd, F_SETFL, O_DIRECT);
    EXPECT_EQ(write(fd, a, bytes), bytes);
    protect_pages(b, bytes);
    EXPECT_EQ(pread(fd, b, bytes, 0), bytes);
    EXPECT_EACH(b, count, i);
}

CASE(a_large_file_transfer_takes_little_extra_memory) {
    const size_t count = 16 << 20, bytes = count * sizeof(int);
    int *a = device_counted(count), fd = scratch_file();
    EXPECT_EACH(a, count, i);
    rusage before, after;
    EXPECT_OK(getrusage(RUSAGE_SELF, &before));
    EXPECT_EQ(write(fd, a, bytes), bytes);
    EXPECT_EQ(pread(fd, a, bytes, 0), bytes);
    EXPECT_OK(getrusage(RUSAGE_SELF, &after));
    EXPECT(after.ru_maxrss - before.ru_maxrss < 16 << 10);
}

CASE(a_read_that_blocks_survives_launches) {
    int *a = host_counted(), ends[2], sevens[] = {7, 7};
    EXPECT_OK(pipe(ends));
    std::thread reader([&] { EXPECT_EQ(read(ends[0], a, BYTES), sizeof sevens); });
    for (int round = 0; round < 10; round++) {
        usleep(2000);
        gpu::run(add, a + 2, N - 2, 1);
    }
    EXPECT_EQ(write(ends[1], sevens, sizeof sevens), sizeof sevens);
    reader.join();
    EXPECT_ON_BOTH_SIDES(a, N, i < 2 ? 7 : i + 10);
}

CASE(a_blocked_reader_can_be_cancelled) {
    static int ends[2];
    static FILE *file;
    EXPECT_OK(pipe(ends));
    file = fdopen(ends[0], "r");
    void *(*readers[])(void *) = {
        [](void *to) { return (void *)read(ends[0], to, 4); },
        [](void *to) { return (void *)fread(to, 1, 4, file); },
    };
    int plain;
    for (int *to : {&plain, device_counted()}) {
        for (auto reader : readers) {
            pthread_t thread;
            void *result;
            EXPECT_OK(pthread_create(&thread, nullptr, reader, to));
            EXPECT_OK(pthread_cancel(thread));
            EXPECT_OK(pthread_join(thread, &result));
            EXPECT(result == PTHREAD_CANCELED);
            EXPECT_OK(ftrylockfile(file));
            funlockfile(file);
        }
    }
}

CASE(a_stream_socket_carries_an_array) {
    int *a = device_counted(), *b = gpu::managed(N), ends[2];
    EXPECT_OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    protect_pages(b, BYTES);
    // Nobody is reading yet, so this is short.
    ssize_t sent = send(ends[0], a, BYTES, MSG_DONTWAIT);
    EXPECT(sent > 0 && size_t(sent) < BYTES);
    auto receive = [&] { EXPECT_EQ(__recv_chk(ends[1], b, BYTES, BYTES, MSG_WAITALL), BYTES); };
    std::thread receiver(receive);
    iovec rest = {(char *)a + sent, BYTES - sent};
    msghdr header = {};
    header.msg_iov = &rest;
    header.msg_iovlen = 1;
    EXPECT_EQ(sendmsg(ends[0], &header, 0), BYTES - sent);
    receiver.join();
    EXPECT_ON_BOTH_SIDES(b, N, i);
}

CASE(datagrams_keep_their_bounds_and_addresses) {
    struct Shared {
        sockaddr_in to, from;
        socklen_t from_len;
        timespec limit;
        iovec parts[2];
        mmsghdr headers[2];
    } *s = gpu::managed<Shared>(64);
    int *a = device_counted(), *b = host_counted();
    sockaddr_in own;
    int sender = bound_socket(own), receiver = bound_socket(s->to);
    s->from_len = sizeof s->from;
    // Under `rewrite` this one is demoted once it holds pointers.
    auto protect_all = [&] { protect_pages(s, 4), protect_pages(a, 4), protect_pages(b, 4); };

    protect_all();
    EXPECT_EQ(sendto(sender, a + 100, 4000, 0, (sockaddr *)&s->to, sizeof s->to), 4000);
    protect_all();
    EXPECT_EQ(__recvfrom_chk(receiver, b, 40, 40, MSG_TRUNC, (sockaddr *)&s->from, &s->from_len),
              4000);
    EXPECT(s->from_len == sizeof own && s->from.sin_port == own.sin_port);
    EXPECT_EACH(b, N, i < 10 ? i + 100 : i);

    auto describe = [&](int *array, size_t bytes, sockaddr_in *address) {
        for (size_t m = 0; m < 2; m++) {
            s->parts[m] = {array + 1000 * m, bytes + 4 * m};
            s->headers[m] = {{address, sizeof *address, &s->parts[m], 1, nullptr, 0, 0}, 0};
        }
        protect_all();
    };
    describe(a + 5000, 40, &s->to);
    EXPECT_EQ(sendmmsg(sender, s->headers, 2, 0), 2);
    EXPECT(s->headers[0].msg_len == 40 && s->headers[1].msg_len == 44);
    s->from = {};
    s->limit = {10, 0};
    describe(b, 400, &s->from);
    EXPECT_EQ(recvmmsg(receiver, s->headers, 2, 0, &s->limit), 2);
    EXPECT(s->headers[0].msg_len == 40 && s->headers[1].msg_len == 44);
    EXPECT_EQ(s->from.sin_port, own.sin_port);
    EXPECT_EACH(b, N, i < 10 || within(i, 1000, 11) ? i + 5000 : i);
}

CASE(a_descriptor_passes_in_a_managed_control_buffer) {
    int *a = device_counted(), ends[2], passed[2];
    char *control = gpu::managed<char>(8192);
    EXPECT_OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    EXPECT_OK(pipe(passed));
    iovec part = {a + 8, 8};
    msghdr header = {nullptr, 0, &part, 1, control, CMSG_SPACE(sizeof(int)), 0};
    cmsghdr *rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &passed[1], sizeof(int));
    protect_pages(control, 4);
    EXPECT_EQ(sendmsg(ends[0], &header, 0), 8);

    part = {a, 4};
    header.msg_control = control + 4096;
    header.msg_controllen = 4096;
    protect_pages(control, 4);
    EXPECT_EQ(recvmsg(ends[1], &header, 0), 4);
    EXPECT(header.msg_flags == MSG_TRUNC && header.msg_controllen == CMSG_SPACE(sizeof(int)));
    EXPECT_EACH(a, N, i == 0 ? 8 : i);
    int received;
    char byte;
    std::memcpy(&received, CMSG_DATA(CMSG_FIRSTHDR(&header)), sizeof(int));
    EXPECT(write(received, "x", 1) == 1 && read(passed[0], &byte, 1) == 1 && byte == 'x');
}
