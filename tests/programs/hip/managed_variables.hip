// __managed__ variables, which the runtime allocates itself, with or without the agent.

#include "../cases/main.cpp"
#include "../shim/runtime.hip"

__managed__ int total;
__managed__ int *held;

KERNEL(sum_into_total, const int *array, size_t count) {
    FOR_EACH(once, 1) for (size_t i = 0; i < count; i++) MANAGED_ON_DEVICE(total) += at(array + i);
}

KERNEL(add_to_held, size_t count) { FOR_EACH(i, count) at(MANAGED_ON_DEVICE(held) + i) += 1; }

CASE(managed_variable_is_shared_with_kernels) {
    int *a = host_counted();
    total = 5;
    gpu::run(sum_into_total, a, 100);
    EXPECT_EQ(total, 5 + 4950);
    // Its address is an argument like any other.
    gpu::run(add, &total, 1, 45);
    gpu::run(assign, a, &total, 1);
    EXPECT_EQ(a[0], 5000);
}

CASE(managed_variable_holds_an_array) {
    int *a = held = host_counted();
    gpu::run(add_to_held, N);
    EXPECT_EACH(a, N, i + 1);
}
