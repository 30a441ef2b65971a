// The self-test's kernels, for hipRTC. kernels.ptx has the same ones. Each parameter has 8 bytes.

typedef unsigned long long word;

static __device__ word element() { return word(blockIdx.x) * blockDim.x + threadIdx.x; }

extern "C" __global__ void utpx_selftest_add(word *array, word count, word amount) {
    word i = element();
    if (i < count) array[i] += amount;
}

extern "C" __global__ void utpx_selftest_add_through(word **pointer, word count, word amount) {
    word i = element();
    if (i < count) (*pointer)[i] += amount;
}

extern "C" __global__ void utpx_selftest_triad(double *a, const double *b, const double *c,
                                               word count, double scalar) {
    word i = element();
    if (i < count) a[i] = b[i] + scalar * c[i];
}
