// A static kernel with the same symbol as the one in put_last.hip, and another layout.

#include "../shim/check.h"
#include "../shim/kernel.h"

namespace {
struct Product {
    int *place;
    int value, factor;
};
} // namespace

KERNEL(put, Product product) { FOR_EACH(i, 1) at(product.place) = product.value * product.factor; }

// Has the kernel store 42.
extern "C" void put_first(int *place) {
    put<<<1, 1>>>({place, 6, 7});
    EXPECT_OK(hipGetLastError());
    EXPECT_OK(hipDeviceSynchronize());
}

extern "C" const void *put_first_kernel() { return reinterpret_cast<const void *>(put); }
