// cuBLAS on managed arrays, checked against the host. The values are small integers, so every sum
// is exact in any order.

#include <cublas_v2.h>

#include <vector>

#include "../guard.h"
#include "../shim/check.h"

constexpr int SIDE = 384, COUNT = SIDE * SIDE;

static double *managed_matrix(int period) {
    double *matrix;
    EXPECT_OK(cudaMallocManaged(&matrix, COUNT * sizeof(double)));
    for (int i = 0; i < COUNT; i++) matrix[i] = i % period - period / 2;
    return matrix;
}

// Of column-major matrices.
static std::vector<double> product(const double *a, const double *b) {
    std::vector<double> c(COUNT);
    for (int column = 0; column < SIDE; column++)
        for (int k = 0; k < SIDE; k++)
            for (int row = 0; row < SIDE; row++)
                c[column * SIDE + row] += a[k * SIDE + row] * b[column * SIDE + k];
    return c;
}

int main() {
    cudaDeviceProp properties;
    EXPECT_OK(cudaGetDeviceProperties(&properties, 0));
    require_safe_managed_memory(properties.name);
    cublasHandle_t blas;
    EXPECT_OK(cublasCreate(&blas));
    double *a = managed_matrix(7), *b = managed_matrix(11), *c = managed_matrix(13);
    const double zero = 0, one = 1, three = 3;

    // The second round shows that a library sees what the host wrote after the first.
    for (int round = 0; round < 2; round++) {
        a[COUNT / 2] = 100 * round;
        std::vector<double> expected = product(a, b);
        EXPECT_OK(cublasDgemm(blas, CUBLAS_OP_N, CUBLAS_OP_N, SIDE, SIDE, SIDE, &one, a, SIDE, b,
                              SIDE, &zero, c, SIDE));
        EXPECT_OK(cudaDeviceSynchronize());
        EXPECT_EACH(c, COUNT, expected[i]);

        EXPECT_OK(cublasDaxpy(blas, COUNT - 5, &three, a + 5, 1, c, 1));
        EXPECT_OK(cudaDeviceSynchronize());
        for (int i = 0; i < COUNT - 5; i++) expected[i] += 3 * a[i + 5];
        EXPECT_EACH(c, COUNT, expected[i]);

        double dot = 0, expected_dot = 0;
        EXPECT_OK(cublasDdot(blas, COUNT, b, 1, c, 1, &dot));
        for (int i = 0; i < COUNT; i++) expected_dot += b[i] * expected[i];
        EXPECT_EQ(dot, expected_dot);
    }
    EXPECT_OK(cublasDestroy(blas));
    for (double *matrix : {a, b, c}) EXPECT_OK(cudaFree(matrix));
    return 0;
}
