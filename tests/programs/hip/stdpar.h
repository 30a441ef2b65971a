// The heap that HIP's stdpar puts behind every malloc and new: a pool over hipMallocManaged, with a
// header before each block.
#pragma once

#include <memory>
#include <memory_resource>

#include "../shim/hip.h"

namespace stdpar {

struct Header {
    void *block;
    size_t size, align;
};

class Managed final : public std::pmr::memory_resource {
    void *do_allocate(size_t bytes, size_t) override {
        void *block = nullptr;
        gpu::guard_managed_memory();
        EXPECT_OK(hipMallocManaged(&block, bytes));
        return block;
    }
    void do_deallocate(void *block, size_t, size_t) override { EXPECT_OK(hipFree(block)); }
    bool do_is_equal(const memory_resource &other) const noexcept override {
        return this == &other;
    }
};

// The pool keeps its own records in managed memory too, with the address of every large block.
inline std::pmr::memory_resource &heap() {
    static Managed managed;
    static std::pmr::synchronized_pool_resource pool({0, 15 << 10}, &managed);
    return pool;
}

inline void *malloc(size_t bytes) {
    constexpr size_t ALIGN = alignof(std::max_align_t);
    size_t size = sizeof(Header) + bytes + ALIGN - 1, room = size - sizeof(Header);
    void *block = heap().allocate(size, ALIGN), *start = static_cast<Header *>(block) + 1;
    std::align(ALIGN, bytes, start, room);
    static_cast<Header *>(start)[-1] = {block, size, ALIGN};
    return start;
}

// Memory that the runtime does not call managed must be the C library's.
inline void free(void *start) {
    Header *header = static_cast<Header *>(start) - 1;
    hipPointerAttribute_t attributes{};
    (void)hipPointerGetAttributes(&attributes, header);
    (void)hipGetLastError();
    if (attributes.isManaged) {
        heap().deallocate(header->block, header->size, header->align);
    } else {
        std::free(start);
    }
}

template <class T> struct Allocator {
    using value_type = T;
    T *allocate(size_t count) { return static_cast<T *>(malloc(count * sizeof(T))); }
    void deallocate(T *start, size_t) { free(start); }
    bool operator==(const Allocator &) const = default;
};

} // namespace stdpar
