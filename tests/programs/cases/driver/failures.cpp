// Failures around the agent: a kernel crashes, or a system call is denied.

#include <cerrno>

#include "../../confine.h"
#include "../../shim/driver.h"
#include "../case.h"

CASE(host_reads_an_array_after_a_kernel_crashed) {
    int *a = host_counted();
    gpu::launch(nullptr, assign, a, nullptr, 1);
    EXPECT_EQ(a[N - 1], N - 1);
    EXPECT_EQ(cuCtxSynchronize(), CUDA_ERROR_ILLEGAL_ADDRESS);
    EXPECT_EQ(a[N / 2], N / 2);
}

CASE(mprotect_is_chosen_when_userfaultfd_is_denied) {
    // As a container's default seccomp profile does.
    EXPECT_OK(confine(SYS_userfaultfd, SECCOMP_RET_ERRNO | EPERM));
    int *a = device_counted();
    a[0] = 7;
    gpu::run(add, a, N, 1);
    EXPECT_EACH(a, N, i == 0 ? 8 : i + 1);
}
