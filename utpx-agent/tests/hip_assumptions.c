// The constants and layouts that the agent assumes of HIP. This only has to compile.

#include <hip/hip_runtime_api.h>
#include <stddef.h>

#define IS(expression, value) _Static_assert((expression) == (value), #expression " is not " #value)

IS(hipErrorInvalidValue, 1);
IS(hipErrorOutOfMemory, 2);
IS(hipErrorDeinitialized, 4);
IS(hipErrorIllegalAddress, 700);
IS(hipErrorNotSupported, 801);

IS(hipMemcpyHostToHost, 0);
IS(hipMemcpyHostToDevice, 1);
IS(hipMemcpyDeviceToHost, 2);
IS(hipMemcpyDeviceToDevice, 3);
IS(hipMemcpyDefault, 4);

IS(hipMemAttachGlobal, 1);
IS(hipMemAttachHost, 2);
IS(hipHostMallocPortable | hipHostMallocMapped, 3);
IS(hipHostRegisterPortable | hipHostRegisterMapped, 3);
IS(hipStreamNonBlocking, 1);
IS(hipEventDisableTiming, 2);
IS(hipStreamCaptureModeRelaxed, 2);
IS(hipStreamCaptureStatusNone, 0);
IS(hipMemAdviseSetPreferredLocation, 3);
IS(hipMemAdviseSetAccessedBy, 5);
IS(hipDeviceAttributeHostNativeAtomicSupported, 15);
IS(hipDeviceAttributeIntegrated, 16);
IS(hipInvalidDeviceId, -2);
IS((size_t)hipStreamPerThread, 2);
IS((size_t)HIP_LAUNCH_PARAM_BUFFER_POINTER, 1);
IS((size_t)HIP_LAUNCH_PARAM_BUFFER_SIZE, 2);
IS((size_t)HIP_LAUNCH_PARAM_END, 3);

IS(HIP_POINTER_ATTRIBUTE_DEVICE_POINTER, 3);
IS(HIP_POINTER_ATTRIBUTE_HOST_POINTER, 4);
IS(HIP_POINTER_ATTRIBUTE_BUFFER_ID, 7);
IS(HIP_POINTER_ATTRIBUTE_IS_MANAGED, 8);
IS(HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9);
IS(HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR, 11);
IS(HIP_POINTER_ATTRIBUTE_RANGE_SIZE, 12);
IS(hipMemRangeAttributeAccessedBy, 3);
IS(hipMemRangeAttributeCoherencyMode, 100);

IS(sizeof(hipPointerAttribute_t), 32);
IS(offsetof(hipPointerAttribute_t, device), 4);
IS(offsetof(hipPointerAttribute_t, devicePointer), 8);
IS(offsetof(hipPointerAttribute_t, hostPointer), 16);
IS(offsetof(hipPointerAttribute_t, isManaged), 24);

IS(sizeof(hipKernelNodeParams), 64);
IS(offsetof(hipKernelNodeParams, extra), 16);
IS(offsetof(hipKernelNodeParams, func), 24);
IS(offsetof(hipKernelNodeParams, kernelParams), 48);
IS(sizeof(hip_Memcpy2D), 128);
IS(sizeof(hipMemcpy3DParms), 160);
IS(sizeof(hipMemsetParams), 48);
IS(sizeof(hipResourceDesc), 64);
IS(sizeof(HIP_RESOURCE_DESC), 144);
IS(offsetof(hipPitchedPtr, pitch), 8);

#if HIP_VERSION_MAJOR < 6
IS(hipMemoryTypeHost, 0);
IS(sizeof(HIP_MEMCPY3D), 128);
#else
IS(hipMemoryTypeManaged, 3);
IS(sizeof(HIP_MEMCPY3D), 184);
IS(sizeof(hipGraphNodeParams), 256);
IS(offsetof(hipGraphNodeParams, kernel), 16);
IS(hipGraphNodeTypeKernel, 0);
IS(hipGraphNodeTypeMemcpy, 1);
IS(hipGraphNodeTypeMemset, 2);
IS(hipGraphNodeTypeHost, 3);
#endif

#if HIP_VERSION_MAJOR >= 7
IS(sizeof(hipLaunchConfig_t), 56);
IS(offsetof(hipLaunchConfig_t, dynamicSmemBytes), 24);
IS(offsetof(hipLaunchConfig_t, stream), 32);
IS(offsetof(hipLaunchConfig_t, attrs), 40);
IS(offsetof(hipLaunchConfig_t, numAttrs), 48);
IS(sizeof(HIP_LAUNCH_CONFIG), 56);
IS(offsetof(HIP_LAUNCH_CONFIG, sharedMemBytes), 24);
IS(offsetof(HIP_LAUNCH_CONFIG, hStream), 32);
IS(offsetof(HIP_LAUNCH_CONFIG, attrs), 40);
IS(offsetof(HIP_LAUNCH_CONFIG, numAttrs), 48);
IS(sizeof(hipLaunchAttribute), 72);
IS(sizeof(hipMemcpyAttributes), 24);
IS(sizeof(hipMemcpy3DBatchOp), 112);
IS(sizeof(hipMemcpy3DPeerParms), 168);
IS(hipMemLocationTypeDevice, 1);
IS(hipMemLocationTypeHost, 2);
#endif
