// Thrust on plain or managed memory, as the argument says. Prints a digest of each result.

#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>
#include <thrust/unique.h>

#include <cstdint>
#include <random>
#include <string_view>
#include <vector>

#include "../guard.h"
#include "../shim/check.h"

constexpr size_t COUNT = 1'000'003;

// The host uses a managed array in place, and a plain one through copies.
class Array {
public:
    explicit Array(bool is_managed) : is_managed(is_managed) {
        size_t bytes = COUNT * sizeof *begin;
        EXPECT_OK(is_managed ? cudaMallocManaged(&begin, bytes) : cudaMalloc(&begin, bytes));
        end = begin + COUNT;
    }

    template <class Use> void on_host(Use use) {
        EXPECT_OK(cudaDeviceSynchronize());
        if (is_managed) return use(begin);
        std::vector<uint32_t> copy(COUNT);
        EXPECT_OK(cudaMemcpy(copy.data(), begin, COUNT * sizeof *begin, cudaMemcpyDefault));
        use(copy.data());
        EXPECT_OK(cudaMemcpy(begin, copy.data(), COUNT * sizeof *begin, cudaMemcpyDefault));
    }

    void print(const char *name) {
        on_host([name](const uint32_t *values) {
            unsigned long long digest = 0;
            for (size_t i = 0; i < COUNT; i++) digest = digest * 1'000'000'007 + values[i];
            std::printf("%s %llx\n", name, digest);
        });
    }

    uint32_t *begin, *end;

private:
    bool is_managed;
};

int main(int argc, char **argv) {
    bool is_managed = argc == 2 && argv[1] == std::string_view("managed");
    cudaDeviceProp properties;
    EXPECT_OK(cudaGetDeviceProperties(&properties, 0));
    if (is_managed) require_safe_managed_memory(properties.name);
    Array keys(is_managed), values(is_managed);
    std::mt19937 random;

    // The second round shows that the library sees what the host wrote after the first.
    for (size_t stride : {1, 1000}) {
        keys.on_host([&](uint32_t *key) {
            for (size_t i = 0; i < COUNT; i += stride) key[i] = random() % COUNT;
        });
        thrust::sequence(thrust::device, values.begin, values.end);
        thrust::stable_sort_by_key(thrust::device, keys.begin, keys.end, values.begin);
        values.print("sort");
        thrust::inclusive_scan(thrust::device, values.begin + 3, values.end, values.begin + 3);
        values.print("scan");
        std::printf("reduce %u\n", thrust::reduce(thrust::device, values.begin, values.end));
        uint32_t *last = thrust::unique_copy(thrust::device, keys.begin, keys.end, values.begin);
        std::printf("distinct %td\n", last - values.begin);
        values.print("unique");
    }
    return 0;
}
