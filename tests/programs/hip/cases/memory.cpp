// Allocating, freeing and querying memory. What a case prints must not depend on the agent.

#include "hip_case.h"

// Prints a call's code, and clears the last error.
#define SHOW(...) (std::printf("%s: %d\n", #__VA_ARGS__, __VA_ARGS__), (void)hipGetLastError())

// An address as text that is the same in every run.
static std::string relative(const void *address, const void *base) {
    ptrdiff_t offset = static_cast<const char *>(address) - static_cast<const char *>(base);
    return !address ? "null" : size_t(offset) <= BYTES ? "+" + std::to_string(offset) : "elsewhere";
}

static void show_attributes(int *base) {
    int *pointer = base + 5;
    hipPointerAttribute_t all{};
    SHOW(hipPointerGetAttributes(&all, pointer));
    // The first field is the memory's type, whatever the headers call it.
    std::printf("type %d, device %d, device pointer %s, host pointer %s, managed %d, flags %#x\n",
                *reinterpret_cast<int *>(&all), all.device,
                relative(all.devicePointer, base).c_str(), relative(all.hostPointer, base).c_str(),
                all.isManaged, all.allocationFlags);

    for (hipPointer_attribute which :
         {HIP_POINTER_ATTRIBUTE_MEMORY_TYPE, HIP_POINTER_ATTRIBUTE_IS_MANAGED,
          HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL, HIP_POINTER_ATTRIBUTE_RANGE_SIZE,
          HIP_POINTER_ATTRIBUTE_MAPPED, HIP_POINTER_ATTRIBUTE_DEVICE_POINTER,
          HIP_POINTER_ATTRIBUTE_HOST_POINTER, HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR}) {
        void *single = nullptr, *plural = nullptr, *outputs[] = {&plural};
        int single_code = hipPointerGetAttribute(&single, which, pointer);
        int plural_code = hipDrvPointerGetAttributes(1, &which, outputs, pointer);
        auto text = [&](void *value) {
            return size_t(value) <= BYTES ? std::to_string(size_t(value)) : relative(value, base);
        };
        std::printf("attribute %d: %s (code %d), in a list %s (code %d)\n", which,
                    text(single).c_str(), single_code, text(plural).c_str(), plural_code);
    }

    void *start = nullptr, *on_device = nullptr;
    size_t range = 0, size = 0;
    SHOW(hipMemGetAddressRange(&start, &range, pointer));
    SHOW(hipMemPtrGetInfo(pointer, &size));
    SHOW(hipHostGetDevicePointer(&on_device, pointer, 0));
    std::printf("range %s of %zu, size %zu, on the device %s\n", relative(start, base).c_str(),
                range, size, relative(on_device, base).c_str());
}

CASE(pointer_attributes_are_those_of_the_runtime_s_own_managed_memory) {
    for (int *a : {gpu::managed(N), host_counted(), device_counted(), gpu::managed(10)}) {
        show_attributes(a);
        EXPECT(gpu::attributes(a + 5).managed);
    }
    EXPECT_EQ(device_counted()[5], 5);
    for (int *other : {gpu::device(N), gpu::pinned(N)}) show_attributes(other);
}

// Advice is a hint, so the answers need not repeat it.
CASE(advice_and_range_queries_succeed) {
    int *a = split_counted();
    for (auto advice : {hipMemAdviseSetReadMostly, hipMemAdviseSetPreferredLocation,
                        hipMemAdviseSetAccessedBy, hipMemAdviseSetCoarseGrain})
        EXPECT_OK(hipMemAdvise(a, BYTES, advice, 0));
    EXPECT_OK(hipMemPrefetchAsync(a, BYTES, 0, nullptr));
    for (auto which : {hipMemRangeAttributeReadMostly, hipMemRangeAttributePreferredLocation,
                       hipMemRangeAttributeLastPrefetchLocation}) {
        int answer = -7;
        EXPECT_OK(hipMemRangeGetAttribute(&answer, sizeof answer, which, a, BYTES));
        EXPECT(answer >= hipInvalidDeviceId && answer <= 1);
        // ROCm 6 refuses this form, even on its own managed memory.
        if (gpu::runtime_version() > 5) continue;
        void *outputs[] = {&answer};
        size_t size = sizeof answer;
        EXPECT_OK(hipMemRangeGetAttributes(outputs, &size, &which, 1, a, BYTES));
    }
    EXPECT_ON_BOTH_SIDES(a, N, i);
}

static void show_hints(const void *start, size_t bytes) {
    gpu::synchronize();
    for (int which : {1, 2, 3, 4, 100}) {
        int answer[3] = {-7, -7, -7};
        size_t size = which == hipMemRangeAttributeAccessedBy ? sizeof answer : sizeof(int);
        int code = hipMemRangeGetAttribute(answer, size, hipMemRangeAttribute(which), start, bytes);
        std::printf("%d: %d (%d %d %d); ", which, code, answer[0], answer[1], answer[2]);
    }
    std::puts("");
}

CASE(advice_reads_back_as_it_was_given) {
    constexpr size_t PAGE = 4096;
    for (int round = 0; round < 2; round++) {
        int *a = split_counted();
        char *bytes = reinterpret_cast<char *>(a);
        auto show = [&](const char *after) {
            std::printf("after %s\n", after);
            show_hints(bytes, BYTES);
            for (size_t page : {0, 1, 2, 3}) show_hints(bytes + page * PAGE + 8, 8);
            show_hints(bytes + PAGE, 2 * PAGE);
        };
        show("the allocation");
        for (int advice : {1, 3, 5, 100}) {
            EXPECT_OK(hipMemAdvise(bytes + PAGE + 16, PAGE, hipMemoryAdvise(advice), 1));
            show("advice on two pages");
            EXPECT_OK(hipMemAdvise(bytes, BYTES, hipMemoryAdvise(advice), 0));
            show("advice on all");
            EXPECT_OK(hipMemAdvise(bytes + 2 * PAGE, PAGE, hipMemoryAdvise(advice + 1), 0));
            show("undoing it on one page");
        }
        EXPECT_OK(hipMemAdvise(bytes, PAGE, hipMemAdviseSetPreferredLocation, hipCpuDeviceId));
        EXPECT_OK(hipMemPrefetchAsync(bytes, BYTES, 1, nullptr));
        gpu::synchronize();
        EXPECT_OK(hipMemPrefetchAsync(bytes + PAGE, PAGE, hipCpuDeviceId, nullptr));
        show("prefetches");
        EXPECT_ON_BOTH_SIDES(a, N, i);
        EXPECT_OK(gpu::release(a));
    }
}

// Each of these gives a kernel a pointer that is in none of its arguments.
CASE(pointers_in_pinned_and_constant_memory_keep_the_mirror) {
    int *a = host_counted();
    Span here{a, N}, *pinned = gpu::pinned<Span>(1), *constant;
    *pinned = here;
    EXPECT_OK(hipMemcpyToSymbolAsync(HIP_SYMBOL(symbol), &here, sizeof here, 0,
                                     hipMemcpyHostToDevice, nullptr));
    EXPECT_OK(hipGetSymbolAddress(reinterpret_cast<void **>(&constant), HIP_SYMBOL(symbol)));
    for (Span *span : {pinned, constant}) gpu::run(add_through, span, 1);
    EXPECT_EACH(a, N, i + 2);
}

CASE(allocation_flags_get_the_runtime_s_codes) {
    gpu::guard_managed_memory();
    for (unsigned flags : {0, hipMemAttachGlobal, hipMemAttachHost, hipMemAttachSingle, 0x100}) {
        int *a = nullptr;
        SHOW(hipMallocManaged(&a, 0, flags));
        SHOW(hipMallocManaged(&a, BYTES, flags));
        if (!a) continue;
        gpu::run(count_up, a, N);
        EXPECT_EACH(a, N, i);
    }
}

CASE(every_free_treats_managed_memory_as_the_runtime_does) {
    int *a = split_counted();
    SHOW(hipHostFree(a));
    std::printf("still there: %d\n", gpu::attributes(a).managed);
    // ROCm 5 can free in stream order only what came from a pool.
    if (gpu::runtime_version() > 5) {
        a = split_counted();
        hipStream_t stream = new_stream();
        add<<<gpu::GRID, gpu::BLOCK, 0, stream>>>(a, N, 1);
        SHOW(hipFreeAsync(a, stream));
        gpu::synchronize();
        std::printf("still there: %d\n", gpu::attributes(a).managed);
    }
    a = split_counted();
    EXPECT_ON_BOTH_SIDES(a, N, i);
}

#define PARAMETERS void **out

// The device has 64 MiB.
CASE(mirror_is_demoted_to_make_room_for_every_device_allocator) {
    constexpr size_t PITCH = 1 << 20, ROWS = 36, SIZE = PITCH * ROWS, COUNT = SIZE / sizeof(int);
    size_t pitch;
    auto as_volume = [](void **out) {
        hipPitchedPtr volume{};
        hipError_t status = hipMalloc3D(&volume, {PITCH, ROWS, 1});
        *out = volume.ptr;
        return status;
    };
    const Variants<hipError_t(void **)> variants{
        VARIANT(hipMalloc(out, SIZE)),
        VARIANT(hipExtMallocWithFlags(out, SIZE, hipDeviceMallocDefault)),
        VARIANT(hipMallocPitch(out, &pitch, PITCH, ROWS)),
        VARIANT(hipMemAllocPitch(out, &pitch, PITCH, ROWS, 4)),
        VARIANT(as_volume(out)),
        VARIANT(hipMallocAsync(out, SIZE, new_stream())),
    };
    for (auto &variant : variants) {
        // On so small a device, ROCm 7's pool fails without the agent too.
        if (&variant == &variants.back() && gpu::runtime_version() > 6) break;
        int *a = gpu::managed(COUNT);
        void *own = nullptr;
        gpu::run(count_up, a, N);
        run_variant(variant, &own);
        EXPECT_EACH(a, N, i);
        EXPECT_OK(gpu::release(a));
        if (&variant != &variants.back()) EXPECT_OK(gpu::release(own));
    }
}

#undef PARAMETERS
