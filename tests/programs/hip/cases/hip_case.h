// What the cases share that call HIP itself.
#pragma once

#include <functional>
#include <string>

#include "../../cases/case.h"
#include "../../shim/hip.h"

// Several calls that do one thing, each with its own source text.
template <class Signature> struct Variant {
    const char *text;
    std::function<Signature> call;
};
template <class Signature> using Variants = std::vector<Variant<Signature>>;

// Needs the macro PARAMETERS, which gives the names that `...` may use.
#define VARIANT(...) {#__VA_ARGS__, [&](PARAMETERS) { return __VA_ARGS__; }}

// The variant for the per-thread default stream, where only newer headers declare it.
#define SPT(name) gpu::looked_up<decltype(name)>(#name "_spt")

// Adds variants that ROCm 5 lacks.
template <class Signature>
void add_if_newer(Variants<Signature> &variants, std::type_identity_t<Variants<Signature>> newer) {
    if (gpu::runtime_version() > 5) variants.insert(variants.end(), newer.begin(), newer.end());
}

// Makes the call, and waits for it. The last line on stderr names the variant that failed.
template <class Signature, class... Args>
void run_variant(const Variant<Signature> &variant, Args... args) {
    std::fprintf(stderr, "%s\n", variant.text);
    EXPECT_OK(variant.call(args...));
    EXPECT_OK(hipGetLastError());
    gpu::synchronize();
}

// An array with element i equal to i, whose newest values are partly on each side.
inline int *split_counted() {
    int *array = device_counted();
    for (size_t i = N / 3; i < N / 2; i++) array[i] = int(i);
    return array;
}

inline hipStream_t new_stream() {
    return reinterpret_cast<hipStream_t>(gpu::create_stream(Blocking::No));
}

inline hipMemcpy3DParms linear_copy(void *dst, void *src, size_t bytes) {
    hipMemcpy3DParms copy{};
    copy.dstPtr = {dst, bytes, bytes, 1};
    copy.srcPtr = {src, bytes, bytes, 1};
    copy.extent = {bytes, 1, 1};
    copy.kind = hipMemcpyDefault;
    return copy;
}

// The kernel `add` and its arguments, in both forms that a launch takes.
struct AddArguments {
    int *array;
    size_t count = N;
    int amount = 1;

    size_t bytes = offsetof(AddArguments, amount) + sizeof amount;
    void *params[3] = {&array, &count, &amount};
    void *extra[5] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, this, HIP_LAUNCH_PARAM_BUFFER_SIZE, &bytes,
                      HIP_LAUNCH_PARAM_END};
};

inline hipFunction_t function_in(hipModule_t module, const char *name) {
    hipFunction_t function;
    EXPECT_OK(hipModuleGetFunction(&function, module, name));
    return function;
}

inline hipModule_t load_module(const char *path) {
    hipModule_t module;
    EXPECT_OK(hipModuleLoad(&module, path));
    return module;
}

DEVICE_VARIABLE int symbol[N];

KERNEL(add_to_symbol, int amount) { FOR_EACH(i, N) ON_DEVICE(symbol)[i] += amount; }
