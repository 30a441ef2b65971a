// A function of each class in docs/coverage.md, on the CUDA driver API.

#include <cuda.h>

#include "audit.h"

CASE(host_pointers) {
    Protected<size_t[2]> output;
    size_t free, total;
    EXPECT_OK(cuMemGetInfo_v2(&free, &total));
    EXPECT_OK(cuMemGetInfo_v2(&(*output.value)[0], &(*output.value)[1]));
    EXPECT_EQ((*output.value)[1], total);
    output.expect_coherent();
}

CASE(refused) {
    // Whole granules, which the driver would unmap if it were asked.
    constexpr size_t LEN = 2 << 20;
    int *array = device_counted(LEN / sizeof(int));
    EXPECT_EQ(cuMemUnmap(CUdeviceptr(array), LEN), gpu::INVALID_VALUE);
    expect_usable(array);
}

CASE(demoting) {
    int *array = device_counted();
    CUcontext other;
    EXPECT_OK(cuCtxCreate_v4(&other, nullptr, 0, 0));
    EXPECT_OK(cuCtxDetach(other));
    expect_usable(array);
}
