// A static kernel with the same symbol as the one in put_first.hip, and another layout. With
// OWN_SYMBOL, only the name in the source is the same.

#include "../shim/check.h"
#include "../shim/kernel.h"

#ifdef OWN_SYMBOL
#define Product OtherProduct
#endif

namespace {
struct Product {
    long value, factor;
    int *place;
};
} // namespace

KERNEL(put, Product product) {
    FOR_EACH(i, 1) at(product.place) = int(product.value * product.factor);
}

// Has the kernel store 42.
extern "C" void put_last(int *place) {
    put<<<1, 1>>>({6, 7, place});
    EXPECT_OK(hipGetLastError());
    EXPECT_OK(hipDeviceSynchronize());
}
