// libaio and liburing read into managed memory by DMA.

#include <libaio.h>
#include <liburing.h>

#include "../cases/system.h"

constexpr size_t COUNT = 1 << 20, LEN = COUNT * sizeof(int);

CASE(libaio_reads_beside_and_between_launches) {
    int file = counted_file(COUNT, 9);
    io_context_t context = nullptr;
    EXPECT_OK(io_setup(1, &context));
    for (bool launches : {false, true}) {
        int *a = device_counted(COUNT), *other = device_counted();
        iocb request, *list = &request;
        io_event event;
        io_prep_pread(&request, file, a, LEN, 0);
        EXPECT_EQ(io_submit(context, 1, &list), 1);
        if (launches) gpu::run(add, other, 1, 1);
        EXPECT(io_getevents(context, 1, 1, &event, nullptr) == 1 && event.res == LEN);
        EXPECT_ON_BOTH_SIDES(a, COUNT, i + 9);
    }
}

static int finish(io_uring &ring) {
    io_uring_cqe *completion;
    EXPECT_OK(io_uring_wait_cqe(&ring, &completion));
    int result = completion->res;
    io_uring_cqe_seen(&ring, completion);
    return result;
}

CASE(liburing_reads_beside_a_launch) {
    constexpr size_t FIXED = 8 * PAGE_INTS;
    io_uring ring;
    EXPECT_OK(io_uring_queue_init(4, &ring, 0));
    int *plain = device_counted(COUNT), *fixed = device_counted(COUNT);
    int *other = device_counted(COUNT), file = counted_file(COUNT, 9);
    iovec registered{fixed, FIXED * sizeof(int)};
    EXPECT_OK(io_uring_register_buffers(&ring, &registered, 1));
    io_uring_prep_read(io_uring_get_sqe(&ring), file, plain, LEN, 0);
    io_uring_prep_read_fixed(io_uring_get_sqe(&ring), file, fixed, registered.iov_len, 0, 0);
    EXPECT_EQ(io_uring_submit(&ring), 2);
    gpu::run(add, other, 1, 1);
    EXPECT_EQ(finish(ring) + finish(ring), LEN + registered.iov_len);
    EXPECT_ON_BOTH_SIDES(plain, COUNT, i + 9);
    EXPECT_ON_BOTH_SIDES(fixed, COUNT, i < FIXED ? i + 9 : i);
}

CASE(liburing_reads_into_a_held_buffer) {
    auto hold = (int (*)(void *, size_t, uint32_t, void **))dlsym(RTLD_DEFAULT, "utpx_hold");
    auto release = (void (*)(void *))dlsym(RTLD_DEFAULT, "utpx_release");
    int *a = device_counted(COUNT), file = counted_file(COUNT, 9);
    io_uring ring;
    EXPECT_OK(io_uring_queue_init(4, &ring, 0));
    void *held;
    EXPECT_OK(hold(a, LEN, 3, &held));
    io_uring_prep_read(io_uring_get_sqe(&ring), file, a, LEN, 0);
    EXPECT(io_uring_submit(&ring) == 1 && finish(ring) == LEN);
    release(held);
    EXPECT_ON_BOTH_SIDES(a, COUNT, i + 9);
}
