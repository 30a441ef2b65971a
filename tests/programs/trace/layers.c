// Two libraries without frame pointers: a runtime with -DRUNTIME, and else one that calls it.

#include <cuda.h>

size_t runtime_allocate(size_t bytes);

#ifdef RUNTIME
size_t runtime_allocate(size_t bytes) {
    volatile char filler[600] = {0};
    CUdeviceptr address;
    return cuMemAlloc_v2(&address, bytes) == CUDA_SUCCESS ? address + filler[0] : 0;
}
#else
size_t make_table(size_t bytes) {
    return runtime_allocate(bytes) != 0;
}
#endif
