// The runtime's own allocation fails in the middle of a copy, and it lets the exception out.

#include <new>

#include "../shim/hip.h"

static thread_local bool fail_next;

void *operator new(size_t size) {
    if (!fail_next) return std::malloc(size);
    fail_next = false;
    throw std::bad_alloc();
}

void operator delete(void *pointer) noexcept { std::free(pointer); }

int main() {
    const size_t count = 100'000, bytes = count * sizeof(int);
    int *from, *to;
    gpu::guard_managed_memory();
    EXPECT_OK(hipMallocManaged(&from, bytes) || hipMallocManaged(&to, bytes));
    int caught = 0;
    for (int round = 0; round < 4; round++) {
        for (size_t i = 0; i < count; i++) from[i] = round;
        // The first time, the pages have yet to be uploaded.
        for (bool fails : {round > 0, false, true, false}) {
            try {
                fail_next = fails;
                EXPECT_OK(hipMemcpyAsync(to, from, bytes, hipMemcpyDeviceToDevice, nullptr));
            } catch (const std::bad_alloc &) {
                caught++;
            }
            fail_next = false;
            EXPECT_OK(hipDeviceSynchronize());
        }
        EXPECT_EACH(to, count, round);
    }
    EXPECT(caught > 0);
}
