// One of two modules whose kernels share a name and differ in layout.
#pragma once

#include "../shim/kernel.h"

namespace pointer_first {
KERNEL(put, int *place, int value) { FOR_EACH(i, 1) at(place) = value; }
} // namespace pointer_first
