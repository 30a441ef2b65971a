//! The HIP runtime's guards.

use super::Check::*;
use super::Row;
use crate::api::rows::{guards, symbols};

pub(super) const GUARDS: &[Row] = guards! {
    "hipHostUnregister", "hipIpcCloseMemHandle", "hipMemAddressFree", "hipMemMap", "hipMemUnmap"
        => Refuse(0);
    "hipMemSetAccess" => Refuse(0), InArray(2);
    "hipIpcGetMemHandle", "hipMemGetHandleForAddressRange", "hipMemPoolExportPointer",
    "hipMemRetainAllocationHandle" => Refuse(1), Out(0);
    "hipMemGetAccess" => Refuse(2), Out(0), In(1);
    "hipDrvGraphAddMemFreeNode", "hipGraphAddMemFreeNode" => Refuse(4), Out(0), InArray(2);

    "hipPointerSetAttribute" => In(0);
    "hipMemMapArrayAsync", "hipSetValidDevices", "hipSetupArgument" => InArray(0);
    "hipArray3DGetDescriptor", "hipArrayGetDescriptor", "hipCtxCreate", "hipCtxGetCacheConfig",
    "hipCtxGetCurrent", "hipCtxGetDevice", "hipCtxGetFlags", "hipCtxGetSharedMemConfig",
    "hipCtxPopCurrent", "hipDeviceCanAccessPeer", "hipDeviceGet", "hipDeviceGetAttribute",
    "hipDeviceGetCacheConfig", "hipDeviceGetDefaultMemPool", "hipDeviceGetLimit",
    "hipDeviceGetMemPool", "hipDeviceGetP2PAttribute", "hipDeviceGetSharedMemConfig",
    "hipDeviceGetUuid", "hipDevicePrimaryCtxRetain", "hipDeviceTotalMem", "hipDriverGetVersion",
    "hipEventCreate", "hipEventCreateWithFlags", "hipEventElapsedTime", "hipFuncGetAttribute",
    "hipFuncGetAttributes", "hipGetChannelDesc", "hipGetDevice", "hipGetDeviceCount",
    "hipGetDeviceFlags", "hipGetDeviceProperties", "hipGetDevicePropertiesR0000",
    "hipGetDevicePropertiesR0600", "hipGetFuncBySymbol", "hipGetMipmappedArrayLevel",
    "hipGetSymbolAddress", "hipGetSymbolSize", "hipGetTextureAlignmentOffset",
    "hipGetTextureObjectResourceDesc", "hipGetTextureObjectResourceViewDesc",
    "hipGetTextureObjectTextureDesc", "hipGetTextureReference", "hipGraphClone", "hipGraphCreate",
    "hipGraphInstantiateWithFlags", "hipGraphNodeFindInClone", "hipGraphicsGLRegisterBuffer",
    "hipGraphicsGLRegisterImage", "hipGraphicsSubResourceGetMappedArray", "hipHostGetDevicePointer",
    "hipHostGetFlags", "hipIpcGetEventHandle", "hipIpcOpenEventHandle", "hipIpcOpenMemHandle",
    "hipMalloc3D", "hipMemAddressReserve", "hipMemExportToShareableHandle",
    "hipMemGetAllocationPropertiesFromHandle", "hipMemImportFromShareableHandle",
    "hipMemPoolExportToShareableHandle", "hipMemPoolImportFromShareableHandle",
    "hipMipmappedArrayGetLevel", "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor",
    "hipModuleOccupancyMaxActiveBlocksPerMultiprocessorWithFlags",
    "hipOccupancyMaxActiveBlocksPerMultiprocessor",
    "hipOccupancyMaxActiveBlocksPerMultiprocessorWithFlags", "hipPointerGetAttribute",
    "hipPointerGetAttributes", "hipRuntimeGetVersion", "hipStreamCreate",
    "hipStreamCreateWithFlags", "hipStreamCreateWithPriority", "hipTexObjectGetResourceDesc",
    "hipTexObjectGetResourceViewDesc", "hipTexObjectGetTextureDesc", "hipTexRefGetAddress",
    "hipTexRefGetAddressMode", "hipTexRefGetArray", "hipTexRefGetBorderColor",
    "hipTexRefGetFilterMode", "hipTexRefGetFlags", "hipTexRefGetMaxAnisotropy",
    "hipTexRefGetMipMappedArray", "hipTexRefGetMipmapFilterMode", "hipTexRefGetMipmapLevelBias",
    "hipTexRefSetAddress", "hipThreadExchangeStreamCaptureMode", "hipUserObjectCreate" => Out(0);
    "hipDeviceGetName", "hipDeviceGetPCIBusId", "hipMemRangeGetAttribute" => OutArray(0);
    "hipSignalExternalSemaphoresAsync", "hipWaitExternalSemaphoresAsync" => InArray(0), InArray(1);
    "_Z22hipCreateSurfaceObjectPP13__hip_surfacePK15hipResourceDesc", "hipArray3DCreate",
    "hipArrayCreate", "hipChooseDevice", "hipChooseDeviceR0000", "hipChooseDeviceR0600",
    "hipCreateSurfaceObject", "hipImportExternalMemory", "hipImportExternalSemaphore",
    "hipMalloc3DArray", "hipMallocArray", "hipMallocMipmappedArray",
    "hipMemGetAllocationGranularity", "hipMemPoolCreate" => Out(0), In(1);
    "hipDeviceGetByPCIBusId", "hipModuleLoad", "hipModuleLoadData" => Out(0), InArray(1);
    "hipDeviceComputeCapability", "hipDeviceGetStreamPriorityRange",
    "hipGraphicsResourceGetMappedPointer", "hipMemGetAddressRange", "hipMemGetInfo",
    "hipMipmappedArrayCreate", "hipModuleOccupancyMaxPotentialBlockSize",
    "hipModuleOccupancyMaxPotentialBlockSizeWithFlags", "hipOccupancyMaxPotentialBlockSize",
    "hipTexRefGetFormat", "hipTexRefGetMipmapLevelClamp" => Out(0), Out(1);
    "hipGLGetDevices" => Out(0), OutArray(1);
    "hipArrayGetInfo" => Out(0), Out(1), Out(2);
    "hipCreateTextureObject", "hipTexObjectCreate" => Out(0), In(1), In(2), In(3);
    "hipModuleGetGlobal" => Out(0), Out(1), InArray(3);
    "hipModuleLoadDataEx" => Out(0), InArray(1), InArray(3), OutArray(4);
    "hipGetProcAddress" => InArray(0), Out(1), Out(4);
    "hipExternalMemoryGetMappedBuffer", "hipMemCreate" => Out(0), In(2);
    "hipExtStreamCreateWithCUMask", "hipGraphAddChildGraphNode", "hipGraphAddEmptyNode",
    "hipGraphAddEventRecordNode", "hipGraphAddEventWaitNode", "hipGraphAddMemcpyNode1D",
    "hipGraphAddMemcpyNodeFromSymbol", "hipGraphAddMemcpyNodeToSymbol", "hipModuleGetFunction",
    "hipModuleGetTexRef" => Out(0), InArray(2);
    "hipGraphInstantiateWithParams", "hipMemPoolGetAccess", "hipMemPoolImportPointer"
        => Out(0), Out(2);
    "hipGraphInstantiate" => Out(0), Out(2), OutArray(3);
    "hipDrvGraphAddMemcpyNode", "hipDrvGraphAddMemsetNode", "hipGraphAddHostNode",
    "hipGraphAddKernelNode", "hipGraphAddMemcpyNode", "hipGraphAddMemsetNode"
        => Out(0), InArray(2), In(4);
    "hipGraphAddMemAllocNode", "hipGraphAddNode" => Out(0), InArray(2), Out(4);
    "hipBindTexture", "hipBindTexture2D" => Out(0), In(3);
    "hipDrvGraphMemcpyNodeSetParams", "hipGraphHostNodeSetParams", "hipGraphKernelNodeSetParams",
    "hipGraphMemcpyNodeSetParams", "hipGraphMemsetNodeSetParams", "hipTexRefSetAddress2D" => In(1);
    "hipGraphDebugDotPrint", "hipGraphicsMapResources", "hipGraphicsUnmapResources",
    "hipMemPoolSetAccess", "hipStreamUpdateCaptureDependencies" => InArray(1);
    "hipCtxGetApiVersion", "hipDrvGetErrorName", "hipDrvGetErrorString",
    "hipDrvGraphMemcpyNodeGetParams", "hipGraphChildGraphNodeGetGraph",
    "hipGraphEventRecordNodeGetEvent", "hipGraphEventWaitNodeGetEvent", "hipGraphHostNodeGetParams",
    "hipGraphKernelNodeGetParams", "hipGraphMemAllocNodeGetParams", "hipGraphMemFreeNodeGetParams",
    "hipGraphMemcpyNodeGetParams", "hipGraphMemsetNodeGetParams", "hipGraphNodeGetType",
    "hipMemPtrGetInfo", "hipStreamEndCapture" + "_spt", "hipStreamGetDevice",
    "hipStreamGetFlags" + "_spt", "hipStreamGetPriority" + "_spt", "hipStreamIsCapturing" + "_spt",
    "hipTexRefSetBorderColor", "hipTexRefSetMipmappedArray" => Out(1);
    "hipGraphAddDependencies", "hipGraphRemoveDependencies"
        => InArray(1), InArray(2);
    "hipDevicePrimaryCtxGetState", "hipStreamGetCaptureInfo" + "_spt" => Out(1), Out(2);
    "hipGraphGetNodes", "hipGraphGetRootNodes", "hipGraphNodeGetDependencies",
    "hipGraphNodeGetDependentNodes" => OutArray(1), Out(2);
    "hipGraphGetEdges" => OutArray(1), OutArray(2), Out(3);
    "hipStreamGetCaptureInfo_v2" + "_spt" => Out(1), Out(2), Out(3), Out(4), Out(5);
    "hipBindTextureToArray", "hipBindTextureToMipmappedArray", "hipDeviceSetGraphMemAttribute",
    "hipDrvGraphExecMemcpyNodeSetParams", "hipDrvGraphExecMemsetNodeSetParams",
    "hipGraphExecHostNodeSetParams", "hipGraphExecKernelNodeSetParams",
    "hipGraphExecMemcpyNodeSetParams", "hipGraphExecMemsetNodeSetParams",
    "hipGraphKernelNodeSetAttribute", "hipMemPoolSetAttribute" => In(2);
    "hipDeviceGetGraphMemAttribute", "hipGraphExecNodeSetParams", "hipGraphKernelNodeGetAttribute",
    "hipGraphNodeGetEnabled", "hipMemPoolGetAttribute" => Out(2);
    "hipExtStreamGetCUMask" => OutArray(2);
    "hipStreamBeginCaptureToGraph" => InArray(2), InArray(3);
    "hipExtGetLinkTypeAndHopCount", "hipGraphExecUpdate" => Out(2), Out(3);

    // From ROCm 6.4 and 7.
    "hipKernelGetLibrary", "hipKernelGetName", "hipLibraryGetKernelCount",
    "hipModuleGetFunctionCount", "hipOccupancyAvailableDynamicSMemPerBlock" => Out(0);
    "hipLibraryEnumerateKernels" => OutArray(0);
    "hipDeviceGetTexture1DLinearMaxWidth" => Out(0), In(1);
    "hipModuleLoadFatBinary" => Out(0), InArray(1);
    "hipLibraryGetKernel" => Out(0), InArray(2);
    "hipLibraryLoadData", "hipLibraryLoadFromFile"
        => Out(0), InArray(1), InArray(2), OutArray(3), InArray(5), InArray(6);
    "hipGetDriverEntryPoint" + "_spt" => InArray(0), Out(1), Out(3);
    "hipGraphAddBatchMemOpNode", "hipGraphAddExternalSemaphoresSignalNode",
    "hipGraphAddExternalSemaphoresWaitNode" => Out(0), InArray(2), In(4);
    "hipGraphExternalSemaphoresSignalNodeSetParams", "hipGraphExternalSemaphoresWaitNodeSetParams"
        => In(1);
    "hipGraphBatchMemOpNodeGetParams", "hipGraphExecGetFlags",
    "hipGraphExternalSemaphoresSignalNodeGetParams", "hipGraphExternalSemaphoresWaitNodeGetParams",
    "hipStreamGetId" => Out(1);
    "hipGraphExecExternalSemaphoresSignalNodeSetParams",
    "hipGraphExecExternalSemaphoresWaitNodeSetParams", "hipStreamSetAttribute" => In(2);
    "hipStreamGetAttribute" => Out(2);
    "hipLinkCreate" => InArray(1), OutArray(2), Out(3);
    "hipLinkAddData" => InArray(2), InArray(4), InArray(6), InArray(7);
    "hipLinkAddFile" => InArray(2), InArray(4), InArray(5);
    "hipLinkComplete" => Out(1), Out(2);

    // The arguments of these contain further pointers.
    "hipDrvPointerGetAttributes" => InArray(1), InArray(2), Each(2, 0);
    "hipMemRangeGetAttributes" => InArray(0), InArray(1), InArray(2), Each(0, 3);
};
