// Every call that copies or sets memory works on managed memory.

#include "hip_case.h"

// ROCm 6 renumbered the memory types, and the runtime's numbers count, not the headers'.
static hipMemoryType device_memory_type() {
    return hipMemoryType(gpu::runtime_version() > 5 ? 2 : 1);
}

// HIP_MEMCPY3D, whose sizes ROCm 6 widened.
template <class Size> struct DriverBox {
    Size srcCorner[4];
    hipMemoryType srcMemoryType;
    void *srcHost, *srcDevice, *srcArray;
    Size srcPitch, srcHeight = 1, dstCorner[4];
    hipMemoryType dstMemoryType;
    void *dstHost, *dstDevice, *dstArray;
    Size dstPitch, dstHeight = 1, WidthInBytes, Height, Depth = 1;
};

template <class Copy> static Copy driver_copy(void *dst, void *src, size_t bytes) {
    Copy copy{};
    copy.srcMemoryType = copy.dstMemoryType = device_memory_type();
    copy.dstDevice = dst;
    copy.srcDevice = src;
    copy.srcPitch = copy.dstPitch = copy.WidthInBytes = bytes;
    copy.Height = 1;
    return copy;
}

// The address of a temporary, for the call that it is an argument of.
template <class T> static const T *pointer_to(const T &value) { return &value; }

using Copies = Variants<hipError_t(int *, int *, size_t)>;
#define PARAMETERS int *dst, int *src, size_t bytes

// Copies all but the first and last elements of an array, from and to each kind of memory.
static void check_copies(const Copies &variants) {
    int *on_device = gpu::device(N);
    for (auto &variant : variants) {
        int *a = split_counted(), *b = split_counted(), *c = split_counted();
        a[1] = -1;
        run_variant(variant, b + 1, a, BYTES - 2 * sizeof(int));
        run_variant(variant, on_device, b, BYTES);
        run_variant(variant, c, on_device, BYTES);
        EXPECT_ON_BOTH_SIDES(c, N, i == 2 ? -1 : int(within(i, 1, N - 2) ? i - 1 : i));
        for (int *array : {a, b, c}) EXPECT_OK(gpu::release(array));
    }
}

CASE(every_linear_copy_moves_managed_data) {
    hipStream_t stream = new_stream();
    check_copies({
        VARIANT(hipMemcpy(dst, src, bytes, hipMemcpyDefault)),
        VARIANT(hipMemcpy_spt(dst, src, bytes, hipMemcpyDefault)),
        VARIANT(hipMemcpyAsync(dst, src, bytes, hipMemcpyDefault, stream)),
        VARIANT(hipMemcpyAsync_spt(dst, src, bytes, hipMemcpyDefault, nullptr)),
        VARIANT(hipMemcpyWithStream(dst, src, bytes, hipMemcpyDefault, stream)),
        VARIANT(hipMemcpyDtoD(dst, src, bytes)),
        VARIANT(hipMemcpyDtoDAsync(dst, src, bytes, stream)),
        VARIANT(hipMemcpyPeer(dst, 0, src, 0, bytes)),
        VARIANT(hipMemcpyPeerAsync(dst, 0, src, 0, bytes, stream)),
    });
}

CASE(every_shaped_copy_moves_managed_data) {
    hipStream_t stream = new_stream();
    auto plane = driver_copy<hip_Memcpy2D>;
    DriverBox<unsigned> narrow;
    DriverBox<size_t> wide;
    auto box = [&](void *dst, void *src, size_t bytes) {
        narrow = driver_copy<decltype(narrow)>(dst, src, bytes);
        wide = driver_copy<decltype(wide)>(dst, src, bytes);
        return static_cast<HIP_MEMCPY3D *>(gpu::runtime_version() > 5 ? (void *)&wide : &narrow);
    };
    Copies variants{
        VARIANT(hipMemcpy2D(dst, bytes, src, bytes, bytes, 1, hipMemcpyDefault)),
        VARIANT(hipMemcpy2D_spt(dst, bytes, src, bytes, bytes, 1, hipMemcpyDefault)),
        VARIANT(hipMemcpy2DAsync(dst, bytes, src, bytes, bytes, 1, hipMemcpyDefault, stream)),
        VARIANT(hipMemcpyParam2D(pointer_to(plane(dst, src, bytes)))),
        VARIANT(hipMemcpyParam2DAsync(pointer_to(plane(dst, src, bytes)), stream)),
        VARIANT(hipDrvMemcpy2DUnaligned(pointer_to(plane(dst, src, bytes)))),
        VARIANT(hipMemcpy3D(pointer_to(linear_copy(dst, src, bytes)))),
        VARIANT(hipMemcpy3D_spt(pointer_to(linear_copy(dst, src, bytes)))),
        VARIANT(hipMemcpy3DAsync(pointer_to(linear_copy(dst, src, bytes)), stream)),
        VARIANT(hipDrvMemcpy3D(box(dst, src, bytes))),
        VARIANT(hipDrvMemcpy3DAsync(box(dst, src, bytes), stream)),
    };
    add_if_newer(variants, {
        VARIANT(SPT(hipMemcpy2DAsync)(dst, bytes, src, bytes, bytes, 1, hipMemcpyDefault, nullptr)),
        VARIANT(SPT(hipMemcpy3DAsync)(pointer_to(linear_copy(dst, src, bytes)), nullptr)),
    });
    check_copies(variants);
}

CASE(every_copy_with_a_direction_moves_managed_data) {
    hipStream_t stream = new_stream();
    const Copies up{
        VARIANT(hipMemcpyHtoD(dst, src, bytes)),
        VARIANT(hipMemcpyHtoDAsync(dst, src, bytes, stream)),
    };
    const Copies down{
        VARIANT(hipMemcpyDtoH(dst, src, bytes)),
        VARIANT(hipMemcpyDtoHAsync(dst, src, bytes, stream)),
    };
    std::vector<int> pageable(N);
    static int registered[N];
    EXPECT_OK(hipHostRegister(registered, BYTES, hipHostRegisterDefault));
    for (size_t variant = 0; variant < up.size(); variant++) {
        for (int *host : {pageable.data(), +registered, gpu::pinned(N), split_counted()}) {
            int *a = split_counted();
            for (size_t i = 0; i < N; i++) host[i] = -int(i);
            run_variant(up[variant], a, host, BYTES);
            gpu::run(add, a, N, 1);
            run_variant(down[variant], host, a, BYTES);
            EXPECT_EACH(host, N, 1 - int(i));
        }
    }
}

#undef PARAMETERS
#define PARAMETERS int *array

CASE(every_symbol_copy_moves_managed_data) {
    hipStream_t stream = new_stream();
    const void *name = &symbol;
    constexpr auto KIND = hipMemcpyDeviceToDevice;
    Variants<hipError_t(int *)> to{
        VARIANT(hipMemcpyToSymbol(name, array, BYTES, 0, KIND)),
        VARIANT(hipMemcpyToSymbol_spt(name, array, BYTES, 0, KIND)),
        VARIANT(hipMemcpyToSymbolAsync(name, array, BYTES, 0, KIND, stream)),
    }, from{
        VARIANT(hipMemcpyFromSymbol(array, name, BYTES, 0, KIND)),
        VARIANT(hipMemcpyFromSymbol_spt(array, name, BYTES, 0, KIND)),
        VARIANT(hipMemcpyFromSymbolAsync(array, name, BYTES, 0, KIND, stream)),
    };
    using Call = hipError_t(const void *, const void *, size_t, size_t, hipMemcpyKind, hipStream_t);
    auto newer = gpu::looked_up<Call>;
    add_if_newer(to, {
        VARIANT(newer("hipMemcpyToSymbolAsync_spt")(name, array, BYTES, 0, KIND, nullptr)),
    });
    add_if_newer(from, {
        VARIANT(newer("hipMemcpyFromSymbolAsync_spt")(array, name, BYTES, 0, KIND, nullptr)),
    });
    for (size_t variant = 0; variant < to.size(); variant++) {
        int *a = split_counted(), *b = split_counted();
        run_variant(to[variant], a);
        gpu::run(add_to_symbol, int(variant) + 1);
        run_variant(from[variant], b);
        EXPECT_ON_BOTH_SIDES(b, N, i + variant + 1);
    }
}

// Sets `count` elements in each of two places, the first newest on the device and the second on
// the host, to bytes of 7.
static void check_sets(const Variants<hipError_t(int *)> &variants, size_t count) {
    constexpr size_t FIRST = 4, SECOND = 70'000;
    for (auto &variant : variants) {
        int *a = split_counted();
        run_variant(variant, a + FIRST);
        run_variant(variant, a + SECOND);
        auto is_set = [&](size_t i) { return within(i, FIRST, count) || within(i, SECOND, count); };
        EXPECT_ON_BOTH_SIDES(a, N, is_set(i) ? repeated(7) : int(i));
        EXPECT_OK(gpu::release(a));
    }
}

CASE(every_memset_sets_managed_data) {
    constexpr size_t COUNT = 25'000, SIZE = COUNT * sizeof(int);
    hipStream_t stream = new_stream();
    auto row = [](int *start) { return hipPitchedPtr{start, SIZE, SIZE, 1}; };
    hipExtent extent{SIZE, 1, 1};
    Variants<hipError_t(int *)> variants{
        VARIANT(hipMemset(array, 7, SIZE)),
        VARIANT(hipMemset_spt(array, 7, SIZE)),
        VARIANT(hipMemsetAsync(array, 7, SIZE, stream)),
        VARIANT(hipMemsetD8(array, 7, SIZE)),
        VARIANT(hipMemsetD8Async(array, 7, SIZE, stream)),
        VARIANT(hipMemsetD16(array, 0x0707, SIZE / 2)),
        VARIANT(hipMemsetD16Async(array, 0x0707, SIZE / 2, stream)),
        VARIANT(hipMemsetD32(array, repeated(7), COUNT)),
        VARIANT(hipMemsetD32Async(array, repeated(7), COUNT, stream)),
        VARIANT(hipMemset2D(array, SIZE, 7, SIZE, 1)),
        VARIANT(hipMemset2D_spt(array, SIZE, 7, SIZE, 1)),
        VARIANT(hipMemset2DAsync(array, SIZE, 7, SIZE, 1, stream)),
        VARIANT(hipMemset3D(row(array), 7, extent)),
        VARIANT(hipMemset3D_spt(row(array), 7, extent)),
        VARIANT(hipMemset3DAsync(row(array), 7, extent, stream)),
    };
    add_if_newer(variants, {
        VARIANT(SPT(hipMemsetAsync)(array, 7, SIZE, nullptr)),
        VARIANT(SPT(hipMemset2DAsync)(array, SIZE, 7, SIZE, 1, nullptr)),
        VARIANT(SPT(hipMemset3DAsync)(row(array), 7, extent, nullptr)),
    });
    check_sets(variants, COUNT);
}

CASE(stream_writes_set_managed_data) {
    hipStream_t stream = new_stream();
    check_sets({VARIANT(hipStreamWriteValue32(stream, array, repeated(7), 0))}, 1);
    check_sets({VARIANT(hipStreamWriteValue64(stream, array, 0x0707'0707'0707'0707, 0))}, 2);
}

#undef PARAMETERS
