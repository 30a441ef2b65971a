// Cases that need the driver API's own calls or codes, or that change the process for good.

#include <cerrno>

#include "../../confine.h"
#include "../../shim/driver.h"
#include "../case.h"

CASE(c3_stream_callback_runs_between_two_kernels) {
    auto double_each = [](CUstream, CUresult status, void *array) {
        EXPECT_OK(status);
        for (size_t i = 0; i < N; i++) static_cast<int *>(array)[i] *= 2;
    };
    int *a = host_counted();
    gpu::Stream stream = gpu::create_stream(Blocking::No);
    gpu::launch(stream, add, a, N, 1);
    EXPECT_OK(cuStreamAddCallback(reinterpret_cast<CUstream>(stream), double_each, a, 0));
    gpu::launch(stream, add, a, N, 3);
    gpu::synchronize(stream);
    EXPECT_EACH(a, N, 2 * i + 5);
}

CASE(c9_launch_goes_into_another_device_s_stream) {
    gpu::use_device(1);
    gpu::Stream elsewhere = gpu::create_stream(Blocking::No);
    gpu::use_device(0);
    int *a = device_counted();
    gpu::launch(elsewhere, add, a, N, 1);
    gpu::synchronize(elsewhere);
    EXPECT_ON_BOTH_SIDES(a, N, i + 1);
}

CASE(c11_host_reads_an_array_after_a_kernel_crashed) {
    int *a = host_counted();
    gpu::launch(nullptr, assign, a, nullptr, 1);
    EXPECT_EQ(a[N - 1], N - 1);
    EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
    EXPECT_EQ(a[N / 2], N / 2);
}

CASE(mprotect_is_chosen_when_userfaultfd_is_denied) {
    // As a container's default profile does.
    EXPECT_OK(confine(SYS_userfaultfd, SECCOMP_RET_ERRNO | EPERM));
    int *a = device_counted();
    a[0] = 7;
    gpu::run(add, a, N, 1);
    EXPECT_EACH(a, N, i == 0 ? 8 : i + 1);
}
