// A function of each class in docs/coverage.md, on the HIP runtime API.

#include <unistd.h>

#include <cstring>

#include "../shim/hip.h"
#include "audit.h"

// HIP's contexts are deprecated.
#pragma clang diagnostic ignored "-Wdeprecated-declarations"

CASE(handled) {
    Protected<hipGraphNode_t> node;
    int *array = device_counted();
    hipGraph_t graph;
    EXPECT_OK(hipGraphCreate(&graph, 0));
    EXPECT_OK(hipGraphAddMemcpyNode1D(node.value, graph, nullptr, 0, array, array + 10,
                                      10 * sizeof(int), hipMemcpyDeviceToDevice));
    hipGraphNodeType type;
    EXPECT_OK(hipGraphNodeGetType(*node.value, &type));
    hipGraphExec_t executable;
    EXPECT_OK(hipGraphInstantiate(&executable, graph, nullptr, nullptr, 0));
    EXPECT_OK(hipGraphLaunch(executable, nullptr));
    gpu::synchronize();
    EXPECT_ON_BOTH_SIDES(array, N, i < 10 ? i + 10 : i);
    node.expect_coherent();
}

CASE(host_pointers) {
    Protected<char[256]> name;
    EXPECT_OK(hipDeviceGetName(*name.value, sizeof *name.value, 0));
    EXPECT(gpu::device_name() == *name.value);
    name.expect_coherent();
}

// The runtime hands the path to `open`, where an unprivileged user's page fault cannot be handled.
CASE(host_pointer_in_a_system_call) {
    char *path = reinterpret_cast<char *>(device_counted());
    std::strcpy(path, "graph.dot");
    gpu::run(add, reinterpret_cast<int *>(path), N, 0);
    hipGraph_t graph;
    EXPECT_OK(hipGraphCreate(&graph, 0));
    EXPECT_OK(LOOKED_UP(hipGraphDebugDotPrint, hipGraph_t, const char *, unsigned)(graph, path, 0));
    EXPECT_OK(unlink("graph.dot"));
}

CASE(refused) {
    int *array = device_counted();
    hipIpcMemHandle_t handle;
    EXPECT_EQ(hipIpcGetMemHandle(&handle, array), hipErrorInvalidValue);
    EXPECT_EQ(hipGetLastError(), hipErrorInvalidValue);
    expect_usable(array);
}

CASE(harmless) {
    int *array = device_counted();
    hipCtx_t context;
    EXPECT_OK(hipCtxCreate(&context, 0, 0));
    EXPECT_OK(hipCtxDestroy(context));
    EXPECT_OK(hipDevicePrimaryCtxRelease(0));
    EXPECT_OK(hipDevicePrimaryCtxReset(0));
    expect_usable(array);
}
