// STREAM as a CUDA user would write it: the host fills three managed arrays, the GPU runs rounds
// of copy, mul, add and triad, and the host checks every element. With EXPLICIT_COPIES it is the
// baseline that uses malloc, cudaMalloc and cudaMemcpy.
//
// Usage: stream ELEMENTS ROUNDS. Prints one line of JSON.

#include <cmath>

#include "../guard.h"
#include "../shim/check.h"
#include "launch.h"
#include "stream_kernels.h"

constexpr unsigned BLOCK = 1024;

struct Array {
    size_t count, bytes = count * sizeof(double);
    double *host = nullptr, *device = nullptr;

#ifdef EXPLICIT_COPIES
    explicit Array(size_t count) : count(count), host(new double[count]) {
        EXPECT_OK(cudaMalloc(&device, bytes));
    }
    ~Array() {
        EXPECT_OK(cudaFree(device));
        delete[] host;
    }
    void upload() { EXPECT_OK(cudaMemcpy(device, host, bytes, cudaMemcpyHostToDevice)); }
    void download() { EXPECT_OK(cudaMemcpy(host, device, bytes, cudaMemcpyDeviceToHost)); }
#else
    explicit Array(size_t count) : count(count) {
        cudaDeviceProp properties;
        EXPECT_OK(cudaGetDeviceProperties(&properties, 0));
        require_safe_managed_memory(properties.name);
        EXPECT_OK(cudaMallocManaged(&host, bytes));
        device = host;
    }
    ~Array() { EXPECT_OK(cudaFree(device)); }
    void upload() {}
    void download() {}
#endif

    void fill(double value) {
        for (size_t i = 0; i < count; i++) host[i] = value;
    }

    void check(double expected) {
        download();
        size_t wrong = 0;
        for (size_t i = 0; i < count; i++)
            wrong += !(std::abs(host[i] - expected) <= 1e-9 * expected);
        EXPECT_EQ(wrong, 0);
    }
};

int main(int argc, char **argv) {
    size_t count = argc == 3 ? std::strtoull(argv[1], nullptr, 10) : 0;
    int rounds = argc == 3 ? std::atoi(argv[2]) : 0;
    if (count == 0 || count % BLOCK != 0 || rounds < 2) {
        std::fprintf(stderr, "usage: stream ELEMENTS (a multiple of %u) ROUNDS (from 2)\n", BLOCK);
        return 2;
    }
    Array a(count), b(count), c(count);
    double expected_a = 0.1, expected_b = 0.2, expected_c = 0;
    double fill = seconds([&] {
        a.fill(expected_a);
        b.fill(expected_b);
        c.fill(expected_c);
    });

    auto round = [&, blocks = unsigned(count / BLOCK)] {
        copy<<<blocks, BLOCK>>>(a.device, c.device);
        finish();
        mul<<<blocks, BLOCK>>>(b.device, c.device);
        finish();
        add<<<blocks, BLOCK>>>(a.device, b.device, c.device);
        finish();
        triad<<<blocks, BLOCK>>>(a.device, b.device, c.device);
        finish();
        expected_c = expected_a;
        expected_b = SCALAR * expected_c;
        expected_c = expected_a + expected_b;
        expected_a = expected_b + SCALAR * expected_c;
    };
    // Both programs pay for the upload here.
    double first = seconds([&] {
        for (Array *array : {&a, &b, &c}) array->upload();
        round();
    });
    double rest = seconds([&] {
        for (int done = 1; done < rounds; done++) round();
    });
    double check = seconds([&] {
        a.check(expected_a);
        b.check(expected_b);
        c.check(expected_c);
    });

    double gigabytes_a_round = (2 + 2 + 3 + 3) * a.bytes / 1e9;
    double steady = gigabytes_a_round * (rounds - 1) / rest;
    double overall = gigabytes_a_round * rounds / (first + rest);
    std::printf(R"({"steady_gbps":%f,"overall_gbps":%f,"fill_s":%f,"first_s":%f,"check_s":%f})",
                steady, overall, fill, first, check);
    std::puts("");
    return 0;
}
