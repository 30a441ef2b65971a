#include <hip/hip_runtime.h>

struct Span {
    char tag;
    float *data;
};

extern "C" __global__ void mixed(float *out, const float *__restrict__ in, const float *aliased,
                                 int count, Span span) {
    out[blockIdx.x * blockDim.x + threadIdx.x] = in[count] + *aliased + *span.data;
}

extern "C" __global__ void nothing() {}
