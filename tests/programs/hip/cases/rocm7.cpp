// The calls that ROCm 7 added.

#include "hip_case.h"

#if HIP_VERSION_MAJOR >= 7

#define PARAMETERS AddArguments *args

CASE(configured_launches_reach_managed_data) {
    hipFunction_t function = function_in(load_module("common.hsaco"), "add");
    hipLaunchConfig_t config{GRID, BLOCK, 0, new_stream(), nullptr, 0};
    HIP_LAUNCH_CONFIG driver{GRID, 1, 1, BLOCK, 1, 1, 0, config.stream, nullptr, 0};
    // This configuration and its attribute are in pages that the launch protects.
    auto *managed = gpu::managed<hipLaunchConfig_t>(N);
    auto *attributes = reinterpret_cast<hipLaunchAttribute *>(managed + N / 2);
    *attributes = {};
    attributes->id = hipLaunchAttributeCooperative;
    attributes->val.cooperative = 1;
    *managed = {GRID, BLOCK, 0, config.stream, attributes, 1};
    void *kernel = reinterpret_cast<void *>(add);
    check_launches({
        VARIANT(hipLaunchKernelExC(&config, kernel, args->params)),
        VARIANT(hipLaunchKernelExC(managed, kernel, args->params)),
        VARIANT(hipDrvLaunchKernelEx(&driver, function, args->params, nullptr)),
    });
}

#undef PARAMETERS

CASE(kernels_of_a_library_reach_managed_data) {
    int *a = host_counted();
    auto check = [a](hipKernel_t kernel, bool pointer_is_first) {
        expect_put(reinterpret_cast<hipFunction_t>(kernel), pointer_is_first, a);
    };
    hipJitOption *no_jit = nullptr;
    hipLibraryOption *no_options = nullptr;
    for (bool first : {true, false, true}) {
        std::vector<char> image = module_image(first);
        hipLibrary_t from_file, from_memory;
        hipKernel_t kernel;
        EXPECT_OK(hipLibraryLoadFromFile(&from_file, module_file(first), no_jit, 0, 0, no_options, 0, 0));
        EXPECT_OK(hipLibraryGetKernel(&kernel, from_file, "put"));
        check(kernel, first);
        EXPECT_OK(hipLibraryLoadData(&from_memory, image.data(), no_jit, 0, 0, no_options, 0, 0));
        EXPECT_OK(hipLibraryEnumerateKernels(&kernel, 1, from_memory));
        check(kernel, first);
        EXPECT_OK(hipGetLastError());
        for (hipLibrary_t library : {from_file, from_memory}) EXPECT_OK(hipLibraryUnload(library));
        hipModule_t module;
        EXPECT_OK(hipModuleLoadFatBinary(&module, image.data()));
        EXPECT_OK(hipModuleUnload(expect_put(module, first, a)));
    }
}

#define PARAMETERS int *dst, int *src, size_t bytes

CASE(batched_and_peer_copies_move_managed_data) {
    hipStream_t stream = new_stream();
    // The lists are in pages that the copies protect.
    struct Lists {
        void *dsts[2], *srcs[2];
        size_t sizes[2], failed;
        hipMemcpy3DBatchOp box;
    } *lists = gpu::managed<Lists>(1000);
    auto in_halves = [&](int *dst, int *src, size_t bytes) {
        *lists = {{dst, dst + 100}, {src, src + 100}, {400, bytes - 400}, 0, {}};
        gpu::run(count_up, gpu::pinned(1), 1);
        return hipMemcpyBatchAsync(lists->dsts, lists->srcs, lists->sizes, 2, nullptr, nullptr, 0,
                                   &lists->failed, stream);
    };
    auto as_a_box = [&](int *dst, int *src, size_t bytes) {
        hipMemcpy3DBatchOp &box = lists->box = {};
        box.src.type = box.dst.type = hipMemcpyOperandTypePointer;
        box.src.op.ptr = {src, bytes, 1, {}};
        box.dst.op.ptr = {dst, bytes, 1, {}};
        box.extent = {bytes, 1, 1};
        box.srcAccessOrder = hipMemcpySrcAccessOrderStream;
        return hipMemcpy3DBatchAsync(1, &box, &lists->failed, 0, stream);
    };
    hipMemcpy3DPeerParms peer{};
    auto to_peer = [&](int *dst, int *src, size_t bytes) {
        peer.srcPtr = {src, bytes, bytes, 1};
        peer.dstPtr = {dst, bytes, bytes, 1};
        peer.extent = {bytes, 1, 1};
        return &peer;
    };
    check_copies({
        VARIANT(in_halves(dst, src, bytes)),
        VARIANT(as_a_box(dst, src, bytes)),
        VARIANT(hipMemcpy3DPeer(to_peer(dst, src, bytes))),
        VARIANT(hipMemcpy3DPeerAsync(to_peer(dst, src, bytes), stream)),
    });
}

#undef PARAMETERS

CASE(hints_with_a_location_read_back) {
    int *a = split_counted();
    for (hipMemLocationType type : {hipMemLocationTypeDevice, hipMemLocationTypeHost}) {
        EXPECT_OK(hipMemAdvise_v2(a, BYTES, hipMemAdviseSetPreferredLocation, {type, 0}));
        EXPECT_OK(hipMemPrefetchAsync_v2(a, BYTES, {type, 0}, 0, nullptr));
        show_hints(a, BYTES);
    }
    EXPECT_ON_BOTH_SIDES(a, N, i);
}

#endif
