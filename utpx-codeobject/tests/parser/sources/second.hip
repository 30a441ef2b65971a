#include <hip/hip_runtime.h>

template <typename T> __global__ void fill(T value, T *out) { out[threadIdx.x] = value; }

int main() { fill<<<1, 1>>>(1.0, static_cast<double *>(nullptr)); }
