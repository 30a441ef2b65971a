// Valid and invalid hints on the HIP runtime API.

#include "hints.h"

#include <cstring>

#include "../shim/hip.h"

// With the thread's last error, which is how many programs check a call.
static void show(hipError_t code) { std::printf(" %d/%d", code, hipGetLastError()); }

int main() {
    gpu::guard_managed_memory();
    auto allocate = [](size_t size) {
        char *start;
        EXPECT_OK(hipMallocManaged(&start, size));
        return start;
    };
    std::vector<Range> all = ranges(allocate);
    hipStream_t live, destroyed;
    EXPECT_OK(hipStreamCreate(&live) || hipStreamCreate(&destroyed) || hipStreamDestroy(destroyed));
    std::vector<hipStream_t> streams = {nullptr, live};
    // ROCm 5 takes any handle for a stream.
    if (gpu::runtime_version() > 5) streams.push_back(destroyed);
    for (auto [name, start, size] : all) {
        // Where the runtime does not check an overrun, the result depends on what is mapped there.
        bool overruns = std::strstr(name, "overrun");
        for (int advice : {0, 1, 2, 3, 4, 5, 6, 7, 100, 101, 102}) {
            if (overruns && gpu::runtime_version() == 5) break;
            std::printf("\n%s, advice %d:", name, advice);
            for (int device : {-2, -1, 0, 1, 2})
                show(hipMemAdvise(start, size, hipMemoryAdvise(advice), device));
        }
        for (hipStream_t stream : streams) {
            std::printf("\n%s, prefetch:", name);
            for (int device : {-2, -1, 0, 1, 2})
                show(hipMemPrefetchAsync(start, size, device, stream));
            std::printf("\n%s, attach:", name);
            for (unsigned flags : {0, 1, 2, 3, 4, 8})
                if (stream != destroyed) show(hipStreamAttachMemAsync(stream, start, size, flags));
        }
        if (overruns) continue;
        int answer;
        std::printf("\n%s, query:", name);
        show(hipMemRangeGetAttribute(&answer, 4, hipMemRangeAttributeReadMostly, start, size));
    }
    EXPECT_OK(hipDeviceSynchronize());
}
