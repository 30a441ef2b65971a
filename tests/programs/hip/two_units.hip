// Runs the kernels of two translation units on managed memory: put_first.hip, which is built with
// this file, and put_last.hip.
//
// Usage: two_units [AGENT [after-use]]. It loads AGENT once the kernels are registered: before any
// other call to HIP, or after it has used one allocation. With ARGUMENTS_IN_ARRAY set, one more
// launch has its arguments in the managed array.

#include "../shim/hip.h"

extern "C" void put_first(int *), put_last(int *);
extern "C" const void *put_first_kernel();

static int *new_array() {
    int *array = nullptr;
    gpu::guard_managed_memory();
    EXPECT_OK(hipMallocManaged(&array, 1 << 20));
    return array;
}

static void use(int *array) {
    array[0] = array[1] = 0;
    put_first(array);
    put_last(array + 1);
    EXPECT(array[0] == 42 && array[1] == 42);
    if (!getenv("ARGUMENTS_IN_ARRAY")) return;
    struct Arguments {
        int *place, value, factor;
        void *list[1];
    } *arguments = reinterpret_cast<Arguments *>(array + 100'000);
    *arguments = {array + 2, 43, 1, {arguments}};
    put_last(array + 1);
    EXPECT_OK(hipLaunchKernel(put_first_kernel(), 1, 1, arguments->list, 0, nullptr));
    EXPECT_OK(hipDeviceSynchronize());
    EXPECT(array[2] == 43 && arguments->value == 43);
}

int main(int argc, char **argv) {
    int *early = argc > 2 ? new_array() : nullptr;
    if (early) use(early);
    if (argc > 1) EXPECT(dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL));
    for (int *array : {new_array(), early}) {
        if (!array) continue;
        use(array);
        EXPECT_OK(hipFree(array));
    }
    return 0;
}
