// What the driver API's back end offers to cases that call that API themselves.
#pragma once

#include <cuda.h>

#include <string_view>

namespace gpu {

// The code of kernels/MODULE.h: twins on the simulator, and MODULE.cubin on a GPU.
const void *image(std::string_view module);

inline CUdeviceptr address(const void *pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

} // namespace gpu
