// Linux pins managed pages for I/O, or is passed protected ones.

#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <atomic>
#include <cstring>
#include <thread>

#include "../inline_call.h"
#include "system.h"

namespace pinning {

// Long enough for a launch to come before the DMA.
constexpr size_t COUNT = 1 << 20, LEN = COUNT * sizeof(int);

using SystemCall = long (*)(long, long, long, long, long, long);

inline long through_libc(long number, long a, long b, long c, long d, long e) {
    return syscall(number, a, b, c, d, e, 0);
}

// Linux's own AIO, one request at a time.
class Context {
public:
    explicit Context(SystemCall call) : call(call) {
        EXPECT_OK(call(SYS_io_setup, 1, long(&id), 0, 0, 0));
    }

    void start(int command, int fd, const void *buffer, size_t size) {
        request = {};
        request.aio_lio_opcode = command;
        request.aio_fildes = fd;
        request.aio_buf = uintptr_t(buffer);
        request.aio_nbytes = size;
        iocb *list = &request;
        EXPECT_EQ(call(SYS_io_submit, id, 1, long(&list), 0, 0), 1);
    }

    long finish() {
        io_event event;
        EXPECT_EQ(call(SYS_io_getevents, id, 1, 1, long(&event), 0), 1);
        return event.res;
    }

private:
    SystemCall call;
    aio_context_t id = 0;
    iocb request;
};

// An io_uring, one request at a time.
class Ring {
public:
    explicit Ring(SystemCall call)
        : call(call), fd(call(SYS_io_uring_setup, 2, long(&params), 0, 0, 0)) {
        EXPECT(fd >= 0);
        queues = map(IORING_OFF_SQ_RING);
        entries = reinterpret_cast<io_uring_sqe *>(map(IORING_OFF_SQES));
    }

    void register_buffer(iovec buffer) {
        EXPECT_OK(call(SYS_io_uring_register, fd, IORING_REGISTER_BUFFERS, long(&buffer), 1, 0));
    }

    void start(int operation, int file, const void *buffer, size_t size) {
        unsigned tail = word(params.sq_off.tail), slot = tail % params.sq_entries;
        std::memset(&entries[1 - slot], 0, sizeof *entries);
        entries[1 - slot].opcode = operation;
        entries[1 - slot].fd = file;
        entries[1 - slot].addr = uintptr_t(buffer);
        entries[1 - slot].len = size;
        word(params.sq_off.array + 4 * slot) = 1 - slot;
        word(params.sq_off.tail) = tail + 1;
        EXPECT_EQ(call(SYS_io_uring_enter, fd, 1, 0, 0, 0), 1);
    }

    long finish() {
        EXPECT_OK(call(SYS_io_uring_enter, fd, 0, 1, IORING_ENTER_GETEVENTS, 0));
        unsigned slot = word(params.cq_off.head)++ % params.cq_entries;
        return reinterpret_cast<io_uring_cqe *>(queues + params.cq_off.cqes)[slot].res;
    }

private:
    char *map(off_t offset) {
        void *start = mmap(nullptr, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
        EXPECT(start != MAP_FAILED);
        return static_cast<char *>(start);
    }

    std::atomic<unsigned> &word(size_t offset) {
        return *reinterpret_cast<std::atomic<unsigned> *>(queues + offset);
    }

    SystemCall call;
    io_uring_params params{};
    long fd;
    char *queues;
    io_uring_sqe *entries;
};

// Each kind of asynchronous read starts, runs `meanwhile`, and ends.
template <class Meanwhile> void read_by_each_call(Meanwhile meanwhile) {
    Context context(through_libc);
    int file = counted_file(COUNT, 9);
    for (int variant = 0; variant < 4; variant++) {
        int *a = device_counted(COUNT);
        iovec halves[] = {{a, LEN / 2}, {a + COUNT / 2, LEN / 2}};
        aiocb listed{}, *list[] = {nullptr, &listed};
        listed.aio_fildes = file;
        listed.aio_buf = a;
        listed.aio_nbytes = LEN;
        listed.aio_lio_opcode = LIO_READ;
        auto single = variant == 0 ? start_read(file, a, LEN) : nullptr;
        if (variant == 1) EXPECT_OK(lio_listio(LIO_NOWAIT, list, 2, nullptr));
        if (variant == 2) context.start(IOCB_CMD_PREAD, file, a, LEN);
        if (variant == 3) context.start(IOCB_CMD_PREADV, file, halves, 2);
        meanwhile();
        EXPECT_EQ(variant < 2 ? finish_read(variant ? listed : *single) : context.finish(), LEN);
        gpu::run(add, a, COUNT, 1);
        EXPECT_EACH(a, COUNT, i + 10);
    }
}

CASE(asynchronous_reads_beside_launches_lose_nothing) {
    int *other = device_counted();
    read_by_each_call([other] { gpu::run(add, other, 1, 1); });
    EXPECT_EQ(other[0], 4);
}

CASE(asynchronous_reads_between_launches_keep_the_mirror) {
    read_by_each_call([] {});
}

CASE(direct_reads_beside_another_thread_s_launches_lose_nothing) {
    int *a = device_counted(COUNT), *other = device_counted();
    int files[] = {counted_file(COUNT, 1), counted_file(COUNT, 2)};
    std::jthread launcher([other](std::stop_token stop) {
        gpu::use_device(0);
        for (; !stop.stop_requested(); usleep(500)) gpu::run(add, other, 1, 1);
    });
    for (int round = 0; round < 12; round++) {
        iovec whole{a, LEN};
        int file = files[round % 2];
        if (round % 3 == 0) EXPECT_EQ(preadv(file, &whole, 1, 0), LEN);
        if (round % 3 == 1) EXPECT_EQ(syscall(SYS_pread64, file, a, LEN, 0), LEN);
        if (round % 3 == 2) EXPECT_EQ(syscall(SYS_preadv2, file, &whole, 1, 0, 0, 0), LEN);
        EXPECT_EACH(a, COUNT, i + 1 + round % 2);
    }
}

CASE(io_uring_demotes_only_its_own_buffers) {
    Ring ring(through_libc);
    int *fixed = device_counted(COUNT), *plain = device_counted(COUNT),
        *listed = device_counted(COUNT);
    int *other = device_counted(COUNT), file = counted_file(COUNT, 9);
    constexpr size_t FIXED = 8 * PAGE_INTS;
    ring.register_buffer({fixed, FIXED * sizeof(int)});
    gpu::run(add, fixed, FIXED, 5);
    ring.start(IORING_OP_WRITE_FIXED, file, fixed, FIXED * sizeof(int));
    EXPECT_EQ(ring.finish(), FIXED * sizeof(int));

    iovec whole{listed, LEN};
    for (int *a : {plain, listed}) {
        if (a == plain) ring.start(IORING_OP_READ, file, a, LEN);
        else ring.start(IORING_OP_READV, file, &whole, 1);
        gpu::run(add, other, 1, 1);
        EXPECT_EQ(ring.finish(), LEN);
        EXPECT_ON_BOTH_SIDES(a, COUNT, i + (i < FIXED ? 5 : 9));
    }
    EXPECT_EQ(other[0], 2);
}

#ifndef __HIP__
CASE(io_uring_demotes_a_buffer_that_another_call_holds) {
    constexpr size_t FIXED = 8 * PAGE_INTS;
    Ring ring(through_libc);
    int *a = device_counted(COUNT), file = counted_file(COUNT, 9), ends[2];
    EXPECT_OK(pipe(ends));
    auto *polled = new (a) pollfd{ends[0], POLLIN, 0};
    std::thread sleeper([polled] { EXPECT_EQ(poll(polled, 1, -1), 1); });
    usleep(100'000);
    ring.register_buffer({a + PAGE_INTS, FIXED * sizeof(int)});
    EXPECT_EQ(write(ends[1], "", 1), 1);
    sleeper.join();
    gpu::run(add, a, 1, 0);
    ring.start(IORING_OP_READ_FIXED, file, a + PAGE_INTS, FIXED * sizeof(int));
    EXPECT_EQ(ring.finish(), FIXED * sizeof(int));
    EXPECT_ON_BOTH_SIDES((a + PAGE_INTS), FIXED, i + 9);
}

CASE(control_block_may_lie_in_managed_memory) {
    int *a = device_counted(COUNT), *other = device_counted(), file = counted_file(COUNT, 9);
    aiocb &request = *new (gpu::managed<char>(2 << 20)) aiocb{};
    request.aio_fildes = file;
    request.aio_buf = a;
    request.aio_nbytes = LEN;
    EXPECT_OK(aio_read(&request));
    gpu::run(add, other, 1, 1);
    EXPECT_EQ(finish_read(request), LEN);
    EXPECT_ON_BOTH_SIDES(a, COUNT, i + 9);
}

CASE(io_uring_through_inline_system_calls_loses_nothing) {
    constexpr size_t FIXED = 8 * PAGE_INTS;
    int *a = device_counted(COUNT), file = counted_file(COUNT, 9);
    std::memset(a, 0, LEN);
    Ring ring(inline_call);
    ring.register_buffer({a, FIXED * sizeof(int)});
    gpu::run(add, a, FIXED, 5);
    ring.start(IORING_OP_READ_FIXED, file, a, FIXED * sizeof(int));
    EXPECT_EQ(ring.finish(), FIXED * sizeof(int));
    EXPECT_ON_BOTH_SIDES(a, FIXED, i + 9);
}

CASE(aio_through_inline_system_calls_loses_nothing) {
    int *a = device_counted(COUNT), *other = device_counted(), file = counted_file(COUNT, 9);
    std::memset(a, 0, LEN);
    Context context(inline_call);
    context.start(IOCB_CMD_PREAD, file, a, LEN);
    gpu::run(add, other, 1, 1);
    EXPECT_EQ(context.finish(), LEN);
    EXPECT_ON_BOTH_SIDES(a, COUNT, i + 9);
}

CASE(zero_copy_send_carries_a_kernel_s_result) {
    constexpr size_t SENT = 8 * PAGE_INTS, SENT_BYTES = SENT * sizeof(int);
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t len = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), sender = socket(AF_INET, SOCK_STREAM, 0),
        on = 1;
    EXPECT(bind(listener, (sockaddr *)&address, len) == 0 && listen(listener, 1) == 0);
    EXPECT_OK(getsockname(listener, (sockaddr *)&address, &len));
    EXPECT_OK(setsockopt(sender, SOL_SOCKET, SO_ZEROCOPY, &on, sizeof on));
    EXPECT_OK(connect(sender, (sockaddr *)&address, len));
    int receiver = accept(listener, nullptr, nullptr), *a = device_counted(), *b = device_counted();
    EXPECT_EQ(send(sender, a + 5, SENT_BYTES, MSG_ZEROCOPY), SENT_BYTES);
    gpu::run(add, a + 2 * SENT, 1, 1);
    EXPECT_EQ(syscall(SYS_sendto, sender, a + 5 + SENT, 4, MSG_ZEROCOPY, nullptr, 0), 4);
    EXPECT_EQ(syscall(SYS_recvfrom, receiver, b, SENT_BYTES + 4, MSG_WAITALL, nullptr, nullptr),
              SENT_BYTES + 4);
    EXPECT_ON_BOTH_SIDES(b, SENT + 1, i + 5);
}
#endif

CASE(other_system_calls_accept_inaccessible_pages) {
    int *a = device_counted(), ends[2], piped = 0;
    auto protect_pages = [a] { gpu::run(add, a, 1, 0); };
    EXPECT_OK(pipe(ends));
    iovec part{a + 70'000, sizeof(int)};
    EXPECT_EQ(vmsplice(ends[1], &part, 1, 0), sizeof(int));
    protect_pages();
    EXPECT(ioctl(ends[0], FIONREAD, a) == 0 && a[0] == sizeof(int));
    auto *polled = new (a) pollfd{ends[0], POLLIN, 0};
    protect_pages();
    EXPECT(poll(polled, 1, 0) == 1 && polled->revents == POLLIN);
    EXPECT(read(ends[0], &piped, sizeof piped) == sizeof piped && piped == 70'000);

    char *path = std::strcpy(reinterpret_cast<char *>(a), "/dev/null");
    protect_pages();
    int null = open(path, O_RDONLY);
    protect_pages();
    auto *status = reinterpret_cast<struct stat *>(a + 50'000);
    EXPECT(syscall(SYS_fstat, null, status) == 0 && S_ISCHR(status->st_mode));
    protect_pages();
    // It has an effect even if it cannot store its result.
    pid_t child = vfork();
    if (child == 0) _exit(3);
    EXPECT(syscall(SYS_wait4, child, a, 0, nullptr) == child && a[0] == W_EXITCODE(3, 0));
    protect_pages();
    EXPECT_EQ(getrandom(a, BYTES, 0), BYTES);
    EXPECT(a[N - 1] != N - 1 || a[N - 2] != N - 2);
}

} // namespace pinning
