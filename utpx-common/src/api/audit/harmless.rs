//! The exports that need no hook, each group with its reason.

use crate::api::rows::symbols;

pub(super) const CUDA: &[&str] = symbols! {
    // The debugger's entry points.
    "cudbgApiAttach", "cudbgApiDetach", "cudbgApiInit", "cudbgGetAPI", "cudbgGetAPIVersion",
    "cudbgMain", "cudbgPreInit", "cudbgReportAttachProcedureFinished", "cudbgReportDriverApiError",
    "cudbgReportDriverInternalError",
    // No header declares these.
    "cuDriverGetGpuCodeIsaVersion", "cuEGLApiInit", "cuMemGetAttribute" + "_v2",
    // From before CUDA 3.2: their addresses have 32 bits.
    "cuMemFree", "cuMemcpyAtoA", "cuMemcpyAtoD", "cuMemcpyDtoA", "cuMemcpyDtoD",
    "cuMemcpyDtoDAsync", "cuMemsetD16", "cuMemsetD2D16", "cuMemsetD2D32", "cuMemsetD2D8",
    "cuMemsetD32", "cuMemsetD8",
    // These take only numbers and handles.
    "cuCoredumpDeregisterCompleteCallback", "cuCoredumpDeregisterStartCallback",
    "cuCtxDisablePeerAccess", "cuCtxEnablePeerAccess", "cuCtxRecordEvent",
    "cuCtxResetPersistingL2Cache", "cuCtxSetCacheConfig", "cuCtxSetFlags", "cuCtxSetLimit",
    "cuCtxSetSharedMemConfig", "cuCtxWaitEvent", "cuDestroyExternalMemory",
    "cuDestroyExternalSemaphore", "cuDeviceGraphMemTrim", "cuDevicePrimaryCtxSetFlags" + "_v2",
    "cuDeviceSetMemPool", "cuDeviceUnregisterAsyncNotification", "cuEventDestroy" + "_v2",
    "cuFlushGPUDirectRDMAWrites", "cuFuncLoad", "cuFuncSetAttribute", "cuFuncSetBlockShape",
    "cuFuncSetCacheConfig", "cuFuncSetSharedMemConfig", "cuFuncSetSharedSize", "cuGLInit",
    "cuGLRegisterBufferObject", "cuGLSetBufferObjectMapFlags", "cuGLUnmapBufferObject",
    "cuGLUnmapBufferObjectAsync", "cuGLUnregisterBufferObject", "cuGraphDestroy",
    "cuGraphDestroyNode", "cuGraphEventRecordNodeSetEvent", "cuGraphEventWaitNodeSetEvent",
    "cuGraphExecChildGraphNodeSetParams", "cuGraphExecEventRecordNodeSetEvent",
    "cuGraphExecEventWaitNodeSetEvent", "cuGraphKernelNodeCopyAttributes", "cuGraphNodeSetEnabled",
    "cuGraphReleaseUserObject", "cuGraphRetainUserObject", "cuGraphicsResourceSetMapFlags" + "_v2",
    "cuGraphicsUnregisterResource", "cuGreenCtxRecordEvent", "cuGreenCtxWaitEvent", "cuInit",
    "cuKernelSetAttribute", "cuKernelSetCacheConfig", "cuLinkDestroy", "cuLogsUnregisterCallback",
    "cuMulticastAddDevice", "cuMulticastBindMem" + "_v2", "cuMulticastUnbind", "cuParamSetSize",
    "cuParamSetTexRef", "cuParamSetf", "cuParamSeti", "cuProfilerStart", "cuProfilerStop",
    "cuStreamCopyAttributes" + "_ptsz", "cuStreamEndCaptureToCig" + "_ptsz", "cuSurfObjectDestroy",
    "cuSurfRefSetArray", "cuTexObjectDestroy", "cuTexRefDestroy", "cuTexRefSetAddressMode",
    "cuTexRefSetArray", "cuTexRefSetFilterMode", "cuTexRefSetFlags", "cuTexRefSetFormat",
    "cuTexRefSetMaxAnisotropy", "cuTexRefSetMipmapFilterMode", "cuTexRefSetMipmapLevelBias",
    "cuTexRefSetMipmapLevelClamp", "cuTexRefSetMipmappedArray", "cuUserObjectRelease",
    "cuUserObjectRetain",
};

pub(super) const HIP: &[&str] = symbols! {
    // The run-time compiler, which shares no lock with the runtime.
    "hiprtcAddNameExpression", "hiprtcCompileProgram", "hiprtcCreateProgram",
    "hiprtcDestroyProgram", "hiprtcGetBitcode", "hiprtcGetBitcodeSize", "hiprtcGetCode",
    "hiprtcGetCodeSize", "hiprtcGetErrorString", "hiprtcGetLoweredName", "hiprtcGetProgramLog",
    "hiprtcGetProgramLogSize", "hiprtcLinkAddData", "hiprtcLinkAddFile", "hiprtcLinkComplete",
    "hiprtcLinkCreate", "hiprtcLinkDestroy", "hiprtcVersion",
    // Called by the compiler's own code, with static data and local variables.
    "__gnu_f2h_ieee", "__gnu_h2f_ieee", "__hipGetPCH", "__hipPopCallConfiguration",
    "__hipPushCallConfiguration", "__hipRegisterFatBinary", "__hipRegisterManagedVar",
    "__hipRegisterSurface", "__hipRegisterTexture", "__hipRegisterVar",
    // For debuggers and profilers.
    "amd_dbgapi_get_build_id", "amd_dbgapi_get_build_name", "amd_dbgapi_get_git_hash",
    "hipEnableActivityCallback", "hipInitActivityCallback", "hipRegisterActivityCallback",
    "hipRegisterApiCallback", "hipRegisterTracerCallback", "hipRemoveActivityCallback",
    "hipRemoveApiCallback",
    // It launches through the exported `hipModuleLaunchKernel`.
    "_ZN8hip_impl22hipLaunchKernelGGLImplEmRK4dim3S2_jP12ihipStream_tPPv",
    // A HIP context is a device, and these free nothing.
    "hipCtxDestroy", "hipDevicePrimaryCtxRelease", "hipDevicePrimaryCtxReset",
    // It stores its result while it holds no lock.
    "hipCreateChannelDesc",
    // These take only numbers and handles. The address of a kernel or a texture is a handle.
    "_Z23hipDestroySurfaceObjectP13__hip_surface", "hipApiName", "hipConfigureCall",
    "hipCtxDisablePeerAccess", "hipCtxEnablePeerAccess", "hipCtxSetCacheConfig",
    "hipCtxSetSharedMemConfig", "hipCtxSynchronize", "hipDestroyExternalMemory",
    "hipDestroyExternalSemaphore", "hipDestroySurfaceObject", "hipDestroyTextureObject",
    "hipDeviceDisablePeerAccess", "hipDeviceEnablePeerAccess", "hipDeviceGraphMemTrim",
    "hipDevicePrimaryCtxSetFlags", "hipDeviceSetCacheConfig", "hipDeviceSetLimit",
    "hipDeviceSetMemPool", "hipDeviceSetSharedMemConfig", "hipEventDestroy", "hipExtGetLastError",
    "hipFreeMipmappedArray", "hipFuncSetAttribute", "hipFuncSetCacheConfig",
    "hipFuncSetSharedMemConfig", "hipGetCmdName", "hipGetErrorName", "hipGetErrorString",
    "hipGetLastError", "hipGetStreamDeviceId", "hipGraphDestroy", "hipGraphDestroyNode",
    "hipGraphEventRecordNodeSetEvent", "hipGraphEventWaitNodeSetEvent",
    "hipGraphExecChildGraphNodeSetParams", "hipGraphExecEventRecordNodeSetEvent",
    "hipGraphExecEventWaitNodeSetEvent", "hipGraphKernelNodeCopyAttributes",
    "hipGraphNodeSetEnabled", "hipGraphReleaseUserObject", "hipGraphRetainUserObject",
    "hipGraphicsUnregisterResource", "hipInit", "hipKernelNameRef", "hipKernelNameRefByPtr",
    "hipLinkDestroy", "hipMipmappedArrayDestroy", "hipPeekAtLastError", "hipProfilerStart",
    "hipProfilerStop", "hipSetDeviceFlags", "hipStreamCopyAttributes",
    "hipTexObjectDestroy", "hipTexRefSetAddressMode", "hipTexRefSetArray",
    "hipTexRefSetFilterMode", "hipTexRefSetFlags", "hipTexRefSetFormat",
    "hipTexRefSetMaxAnisotropy", "hipTexRefSetMipmapFilterMode", "hipTexRefSetMipmapLevelBias",
    "hipTexRefSetMipmapLevelClamp", "hipUnbindTexture", "hipUserObjectRelease",
    "hipUserObjectRetain",
};
