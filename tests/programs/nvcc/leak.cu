// A solver that leaks a checkpoint in each step, and at last asks for more than there is.

#include <unistd.h>

#include "../expect.h"

__global__ void relax(float *grid) { grid[threadIdx.x] += 1; }

__attribute__((noinline)) void save_checkpoint(const float *grid) {
    void *copy;
    EXPECT(cudaMalloc(&copy, 4 << 20) == cudaSuccess);
    EXPECT(cudaMemcpy(copy, grid, 4 << 20, cudaMemcpyDeviceToDevice) == cudaSuccess);
}

int main() {
    float *grid;
    EXPECT(cudaMalloc(&grid, 256 << 20) == cudaSuccess);
    for (int step = 0; step < 90; step++) {
        for (int sweep = 0; sweep < 20; sweep++) relax<<<dim3(7, 3, 2), dim3(64, 2, 1)>>>(grid);
        save_checkpoint(grid);
        usleep(20 * 1000);
    }
    EXPECT(cudaMalloc(&grid, size_t{1} << 40) == cudaErrorMemoryAllocation);
}
