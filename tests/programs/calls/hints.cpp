// Valid and invalid hints on the CUDA driver API.

#include "hints.h"

#include <cuda.h>

#include <thread>

#include "../shim/gpu.h"

static const CUmemLocation LOCATIONS[] = {{1, 0}, {1, 1}, {1, 2},    {1, -1}, {2, 9}, {3, 0},
                                          {3, -1}, {3, 9999}, {4, 9}, {0, 0}, {77, 0}};

static void single(const Range &range, const std::vector<CUstream> &streams) {
    CUdeviceptr start = CUdeviceptr(range.start);
    for (int advice : {0, 1, 2, 3, 4, 5, 6, 7, 100}) {
        std::printf("\n%s, advice %d:", range.name, advice);
        for (int device : {-2, -1, 0, 1, 2})
            std::printf(" %d", cuMemAdvise(start, range.size, advice, device));
        for (CUmemLocation location : LOCATIONS)
            std::printf(" %d", cuMemAdvise_v2(start, range.size, advice, location));
    }
    for (CUstream stream : streams) {
        std::printf("\n%s, prefetch:", range.name);
        for (int device : {-2, -1, 0, 1, 2})
            std::printf(" %d", cuMemPrefetchAsync(start, range.size, device, stream));
        for (unsigned flags : {0, 1})
            for (CUmemLocation location : LOCATIONS)
                std::printf(" %d",
                            cuMemPrefetchAsync_v2(start, range.size, location, flags, stream));
        std::printf("\n%s, attach:", range.name);
        for (unsigned flags : {0, 1, 2, 3, 4, 8})
            std::printf(" %d", cuStreamAttachMemAsync(stream, start, range.size, flags));
    }
}

static void batch(const Range &first, const Range &second, CUstream stream) {
    CUdeviceptr starts[] = {CUdeviceptr(first.start), CUdeviceptr(second.start)};
    size_t sizes[] = {first.size, second.size}, firsts[][2] = {{0, 1}, {1, 0}, {0, 0}, {0, 2}};
    auto prefetch = [&](CUmemLocation last, size_t *firsts, size_t groups, uint64_t flags) {
        CUmemLocation to[] = {{1, 0}, last};
        std::printf(" %d",
                    cuMemPrefetchBatchAsync(starts, sizes, 2, to, firsts, groups, flags, stream));
    };
    std::printf("\n%s and %s, batch:", first.name, second.name);
    for (CUmemLocation location : LOCATIONS) prefetch(location, firsts[0], 2, 0);
    for (size_t groups : {0, 1, 2, 3})
        for (size_t *indices : firsts) prefetch({2, 0}, indices, groups, 0);
    prefetch({2, 0}, nullptr, 2, 0);
    prefetch({2, 0}, firsts[0], 2, 1);
    for (size_t count : {0, 1, 2})
        for (uint64_t flags : {0, 1})
            std::printf(" %d", cuMemDiscardBatchAsync(starts, sizes, count, flags, stream));
}

int main() {
    gpu::use_device(0);
    std::vector<Range> all = ranges(gpu::managed<char>);
    CUstream live, destroyed;
    EXPECT_OK(cuStreamCreate(&live, 0) || cuStreamCreate(&destroyed, 0));
    EXPECT_OK(cuStreamDestroy_v2(destroyed));
    std::vector<CUstream> streams = {nullptr, CU_STREAM_PER_THREAD, live, destroyed};
    all.push_back({"device", gpu::device<char>(4096), 4096});
    for (const Range &range : all) {
        single(range, streams);
        for (CUstream stream : streams) batch(all[0], range, stream);
    }
    // It has no context.
    std::thread([&] { single(all[0], streams); }).join();
}
