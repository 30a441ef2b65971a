// What HIP programs share: the guard on managed memory, and workarounds for runtime differences.
#pragma once

#include <hip/hip_runtime.h>

#include <string>

#include "../guard.h"
#include "check.h"

// Calls a function that only newer runtimes have, and that older headers therefore lack.
#define LOOKED_UP(name, ...) gpu::looked_up<hipError_t(__VA_ARGS__)>(#name)

namespace gpu {

template <class Function> Function *looked_up(const char *name) {
    void *found = dlsym(RTLD_DEFAULT, name);
    if (!found) fail_at(__FILE__, __LINE__, name, 0, 1);
    return reinterpret_cast<Function *>(found);
}

// The major version of the runtime, which may be newer than the headers.
inline int runtime_version() {
    int version = 0;
    EXPECT_OK(hipRuntimeGetVersion(&version));
    return version / 10'000'000;
}

inline std::string device_name() {
    char name[256] = "";
    EXPECT_OK(hipDeviceGetName(name, sizeof name, 0));
    return name;
}

// Call before allocating managed memory. An AMD card takes no harm from that, so a run that is
// meant to have no agent says so; any other must have the agent's hooks active.
inline void guard_managed_memory() {
    if (!getenv("E2E_NO_AGENT")) require_safe_managed_memory(device_name().c_str());
}

} // namespace gpu
