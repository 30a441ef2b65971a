// One of two modules whose kernels share a name and differ in layout.
#pragma once

#include "../shim/kernel.h"

namespace pointer_last {
KERNEL(put, int value, int factor, int *place) { FOR_EACH(i, 1) at(place) = value * factor; }
} // namespace pointer_last
