// Graphs that are built by hand, and changed after they are built, work on managed memory.

#include "hip_case.h"

namespace {

// One step of a graph, and the parameters that it takes.
struct AddNode {
    AddArguments arguments;
    hipKernelNodeParams params{};

    explicit AddNode(int *array) : arguments{array} {
        params.func = reinterpret_cast<void *>(add);
        params.gridDim = gpu::GRID;
        params.blockDim = gpu::BLOCK;
        params.kernelParams = arguments.params;
    }
};

hipMemsetParams zero_first_ten(int *array) {
    hipMemsetParams params{};
    params.dst = array;
    params.elementSize = sizeof(int);
    params.width = 10;
    params.height = 1;
    return params;
}

// Adds 1 to `a`, copies it to `b`, zeroes the first ten elements of `b`, and copies that to `c`.
struct Chain {
    hipGraph_t graph;
    hipGraphNode_t kernel, copy, set, linear;
    int *a = split_counted(), *b = split_counted(), *c = split_counted();

    Chain() {
        AddNode node(a);
        hipMemcpy3DParms box = linear_copy(b, a, BYTES);
        hipMemsetParams zero = zero_first_ten(b);
        EXPECT_OK(hipGraphCreate(&graph, 0));
        EXPECT_OK(hipGraphAddKernelNode(&kernel, graph, nullptr, 0, &node.params));
        EXPECT_OK(hipGraphAddMemcpyNode(&copy, graph, &kernel, 1, &box));
        EXPECT_OK(hipGraphAddMemsetNode(&set, graph, &copy, 1, &zero));
        EXPECT_OK(hipGraphAddMemcpyNode1D(&linear, graph, &set, 1, c, b, BYTES, hipMemcpyDefault));
    }

    void use_new_arrays() { a = split_counted(), b = split_counted(), c = split_counted(); }

    // Replays the chain with host writes in between.
    void check(hipGraphExec_t executable) {
        hipStream_t stream = new_stream();
        for (int replay = 1; replay <= 2; replay++) {
            a[N - 1] = -replay;
            EXPECT_OK(hipGraphLaunch(executable, stream));
            EXPECT_OK(hipStreamSynchronize(stream));
            EXPECT_EACH(c, N, i < 10 ? 0 : i == N - 1 ? 1 - replay : int(i) + replay);
        }
    }
};

hipGraphExec_t instantiate(hipGraph_t graph) {
    hipGraphExec_t executable;
    EXPECT_OK(hipGraphInstantiate(&executable, graph, nullptr, nullptr, 0));
    return executable;
}

void run_once(hipGraph_t graph) {
    EXPECT_OK(hipGraphLaunch(instantiate(graph), new_stream()));
    gpu::synchronize();
}

} // namespace

CASE(hand_built_graph_reaches_managed_data) {
    Chain chain;
    chain.check(instantiate(chain.graph));
}

CASE(cloned_graph_reaches_managed_data) {
    Chain chain;
    hipGraph_t clone;
    EXPECT_OK(hipGraphClone(&clone, chain.graph));
    chain.check(instantiate(clone));
}

CASE(child_graph_reaches_managed_data) {
    Chain chain;
    hipGraph_t parent;
    hipGraphNode_t child;
    EXPECT_OK(hipGraphCreate(&parent, 0));
    EXPECT_OK(hipGraphAddChildGraphNode(&child, parent, nullptr, 0, chain.graph));
    chain.check(instantiate(parent));
}

CASE(graph_nodes_take_new_managed_pointers) {
    Chain chain;
    int *old = chain.a;
    chain.use_new_arrays();
    AddNode node(chain.a);
    hipMemcpy3DParms box = linear_copy(chain.b, chain.a, BYTES);
    hipMemsetParams zero = zero_first_ten(chain.b);
    EXPECT_OK(hipGraphKernelNodeSetParams(chain.kernel, &node.params));
    EXPECT_OK(hipGraphMemcpyNodeSetParams(chain.copy, &box));
    EXPECT_OK(hipGraphMemsetNodeSetParams(chain.set, &zero));
    EXPECT_OK(hipGraphMemcpyNodeSetParams1D(chain.linear, chain.c, chain.b, BYTES,
                                            hipMemcpyDefault));
    chain.check(instantiate(chain.graph));
    EXPECT_EACH(old, N, i);
}

CASE(executable_graph_s_nodes_take_new_managed_pointers) {
    Chain chain;
    hipGraphExec_t executable = instantiate(chain.graph);
    chain.check(executable);
    chain.use_new_arrays();
    AddNode node(chain.a);
    hipMemcpy3DParms box = linear_copy(chain.b, chain.a, BYTES);
    hipMemsetParams zero = zero_first_ten(chain.b);
    EXPECT_OK(hipGraphExecKernelNodeSetParams(executable, chain.kernel, &node.params));
    EXPECT_OK(hipGraphExecMemcpyNodeSetParams(executable, chain.copy, &box));
    EXPECT_OK(hipGraphExecMemsetNodeSetParams(executable, chain.set, &zero));
    EXPECT_OK(hipGraphExecMemcpyNodeSetParams1D(executable, chain.linear, chain.c, chain.b, BYTES,
                                                hipMemcpyDefault));
    chain.check(executable);
}

CASE(graph_nodes_give_back_the_program_s_pointers) {
    Chain chain;
    hipKernelNodeParams kernel;
    hipMemcpy3DParms box;
    hipMemsetParams zero;
    EXPECT_OK(hipGraphKernelNodeGetParams(chain.kernel, &kernel));
    EXPECT_OK(hipGraphMemcpyNodeGetParams(chain.copy, &box));
    EXPECT_OK(hipGraphMemsetNodeGetParams(chain.set, &zero));
    EXPECT_EQ(*static_cast<int **>(kernel.kernelParams[0]), chain.a);
    EXPECT(box.srcPtr.ptr == chain.a && box.dstPtr.ptr == chain.b);
    EXPECT_EQ(zero.dst, chain.b);
}

CASE(graph_s_symbol_copies_move_managed_data) {
    int *a = split_counted(), *b = split_counted();
    a[3] = -3;
    hipGraph_t graph;
    hipGraphNode_t to, from;
    EXPECT_OK(hipGraphCreate(&graph, 0));
    EXPECT_OK(hipGraphAddMemcpyNodeToSymbol(&to, graph, nullptr, 0, &symbol, a, BYTES, 0,
                                            hipMemcpyDefault));
    EXPECT_OK(hipGraphAddMemcpyNodeFromSymbol(&from, graph, &to, 1, b, &symbol, BYTES, 0,
                                              hipMemcpyDefault));
    run_once(graph);
    EXPECT_ON_BOTH_SIDES(b, N, i == 3 ? -3 : int(i));
}

CASE(per_thread_capture_and_graph_launch_reach_managed_data) {
    int *a = split_counted();
    hipGraph_t graph;
    EXPECT_OK(SPT(hipStreamBeginCapture)(nullptr, hipStreamCaptureModeGlobal));
    gpu::launch(gpu::per_thread_stream(), add, a, N, 1);
    EXPECT_OK(SPT(hipStreamEndCapture)(nullptr, &graph));
    a[0] = 7;
    EXPECT_OK(SPT(hipGraphLaunch)(instantiate(graph), nullptr));
    gpu::synchronize(gpu::per_thread_stream());
    EXPECT_EACH(a, N, i == 0 ? 8 : i + 1);
}

CASE(host_node_is_read_back_changed_and_set_again) {
    int *a = device_counted();
    hipHostNodeParams given{[](void *data) { *static_cast<int *>(data) = -1; }, a}, read{};
    hipGraph_t graph;
    hipGraphNode_t node;
    EXPECT_OK(hipGraphCreate(&graph, 0));
    EXPECT_OK(hipGraphAddHostNode(&node, graph, nullptr, 0, &given));
    EXPECT_OK(hipGraphHostNodeGetParams(node, &read));
    EXPECT(read.fn == given.fn && read.userData == a);
    read.userData = a + 7;
    EXPECT_OK(hipGraphHostNodeSetParams(node, &read));
    run_once(graph);
    EXPECT_ON_BOTH_SIDES(a, N, i == 7 ? -1 : int(i));
}

CASE(host_function_demotes_on_rocm_5) {
    int *a = device_counted();
    gpu::Stream stream = gpu::create_stream(gpu::Blocking::No);
    gpu::run_on_host(stream, [](void *data) { *static_cast<int *>(data) = -1; }, a + 7);
    gpu::launch(stream, add, a, N, 1);
    gpu::synchronize(stream);
    EXPECT_EACH(a, N, i == 7 ? 0 : int(i) + 1);
}
