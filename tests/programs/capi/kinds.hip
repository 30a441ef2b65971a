// Prints the events of each kind of HIP allocation, from C++.

#include <hip/hip_runtime.h>

#include "../../../utpx-agent/include/utpx.h"
#include "../guard.h"
#include "../shim/check.h"

static void print(uint32_t event, const utpx_allocation *allocation, void *) {
    const char *kinds[] = {"", "managed", "device", "pinned"};
    EXPECT_EQ(allocation->vendor, UTPX_VENDOR_HIP);
    std::printf("%c%s %zu\n", event == UTPX_EVENT_ALLOCATED ? '+' : '-', kinds[allocation->kind],
                allocation->size);
}

int main() {
    void *managed, *device, *pinned;
    hipPitchedPtr volume;
    utpx_subscription subscription;
    EXPECT(agent_prevents_managed_memory());
    EXPECT_OK(hipMallocManaged(&managed, 8192));
    EXPECT_OK(UTPX_FIND(utpx_subscribe)(print, nullptr, &subscription));
    EXPECT_OK(hipMalloc(&device, 100));
    EXPECT_OK(hipHostMalloc(&pinned, 200));
    EXPECT_OK(hipMalloc3D(&volume, make_hipExtent(1024, 2, 3)));
    EXPECT_OK(hipFree(volume.ptr));
    EXPECT_OK(hipHostFree(pinned));
    EXPECT_OK(hipFree(device));
    EXPECT_OK(hipDeviceReset());
}
