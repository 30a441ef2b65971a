// Calls whose parameter structures and outputs lie in managed memory that a kernel has just used.

#include <cuda.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "../cases/case.h"

constexpr int IN_STREAM_ORDER = 1;

// A copy of `value` on a protected page.
template <class T> T *evicted(const T &value) {
    int *array = gpu::managed(N);
    std::memcpy(array, &value, sizeof value);
    gpu::run(add, array, N, 0);
    return reinterpret_cast<T *>(array);
}

// Each case keeps its data in a mirror, so that the submission lock is held during the call.
struct Copies {
    int *from = device_counted(), *to = gpu::managed(N);
    CUstream stream = CUstream(gpu::create_stream(Blocking::No));

    CUdeviceptr source(size_t at = 0) const { return CUdeviceptr(from + at); }
    CUdeviceptr target(size_t at = 0) const { return CUdeviceptr(to + at); }

    void expect_copied(size_t count) const {
        EXPECT_OK(cuStreamSynchronize(stream));
        EXPECT_ON_BOTH_SIDES(to, N, i < count ? i : 0);
    }
};

CASE(batch) {
    Copies c;
    CUdeviceptr dsts[] = {c.target(), c.target(100)}, srcs[] = {c.source(), c.source(100)};
    size_t sizes[] = {400, 400}, firsts[] = {0, 1};
    CUmemcpyAttributes attributes[2] = {};
    attributes[0].srcAccessOrder = attributes[1].srcAccessOrder = IN_STREAM_ORDER;
    EXPECT_OK(cuMemcpyBatchAsync_v2(*evicted(dsts), *evicted(srcs), *evicted(sizes), 2,
                                    *evicted(attributes), *evicted(firsts), 2, c.stream));
    c.expect_copied(200);

    size_t *failed = evicted(size_t(7));
    dsts[1] = 0;
    EXPECT_EQ(cuMemcpyBatchAsync(dsts, srcs, sizes, 2, *evicted(attributes), *evicted(firsts), 2,
                                 failed, c.stream),
              gpu::INVALID_VALUE);
    EXPECT_EQ(*failed, 1);
    EXPECT_EQ(cuMemcpyBatchAsync_v2(dsts, srcs, sizes, 2, *evicted(attributes), *evicted(firsts),
                                    size_t(1) << 40, c.stream),
              gpu::INVALID_VALUE);
}

// They lie in the very block that is copied.
CASE(attributes) {
    Copies c;
    auto *attributes = reinterpret_cast<CUmemcpyAttributes *>(c.to + 100);
    attributes->srcAccessOrder = IN_STREAM_ORDER;
    EXPECT_OK(cuMemcpyWithAttributesAsync(c.target(), c.source(), 4000, attributes, c.stream));
    c.expect_copied(1000);
}

CASE(volumes) {
    Copies c;
    CUDA_MEMCPY3D_BATCH_OP operations[2] = {};
    operations[0] = {{1, c.source(), 0, 0, {}}, {1, c.target(), 0, 0, {}}, {40, 5, 2}, 1, 0};
    size_t *failed = evicted(size_t(7));
    EXPECT_EQ(cuMemcpy3DBatchAsync(2, *evicted(operations), failed, 0, c.stream),
              gpu::INVALID_VALUE);
    EXPECT_EQ(*failed, 1);
    EXPECT_OK(cuMemcpy3DBatchAsync(1, *evicted(operations), evicted(size_t(7)), 0, c.stream));
    c.expect_copied(100);
}

// A system call replaces the driver here: without privilege, it cannot write to a protected page.
CASE(inner_outputs) {
    static size_t *size = evicted(size_t(0));
    int *plain = gpu::device(N);
    gpu_sim_observe_calls([](const char *symbol, const uint64_t *) {
        if (std::string_view(symbol) == "cuPointerGetAttributes")
            EXPECT(syscall(SYS_time, size) > 0);
    });
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_RANGE_SIZE;
    void *outputs[] = {size};
    EXPECT_OK(cuPointerGetAttributes(1, &attribute, outputs, CUdeviceptr(plain)));
    EXPECT_EQ(*size, BYTES);
}
