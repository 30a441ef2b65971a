//! The CUDA driver's guards.

use super::Check::*;
use super::Row;
use crate::api::rows::{guards, symbols};

pub(super) const GUARDS: &[Row] = guards! {
    // Each may destroy a context, and does not report whether it did.
    "cuCtxDetach", "cuGreenCtxDestroy" => Demote;
    // A graphics API runs the work, or reads the frame, at a time that the agent cannot see.
    "cuStreamBeginCaptureToCig" + "_ptsz", "cuEGLStreamProducerPresentFrame" => Demote;

    "cuIpcCloseMemHandle", "cuMemAddressFree", "cuMemHostUnregister", "cuMemMap", "cuMemUnmap"
        => Refuse(0);
    "cuMemSetAccess" => Refuse(0), InArray(2);
    "cuIpcGetMemHandle", "cuMemGetHandleForAddressRange", "cuMemPoolExportPointer",
    "cuMemRetainAllocationHandle" => Refuse(1), Out(0);
    "cuMulticastBindAddr" => Refuse(2);
    "cuMemGetAccess" => Refuse(2), Out(0), In(1);
    "cuMulticastBindAddr_v2" => Refuse(3);
    "cuGraphAddMemFreeNode" => Refuse(4), Out(0), InArray(2);

    "cuMemcpy2D", "cuMemcpy2DAsync", "cuMemcpy2DUnaligned", "cuMemcpy3D", "cuMemcpy3DAsync",
    "cuPointerSetAttribute" => In(0);
    "cuMemMapArrayAsync" + "_ptsz" => InArray(0);
    "cuArray3DGetDescriptor" + "_v2", "cuArrayGetDescriptor" + "_v2",
    "cuArrayGetMemoryRequirements", "cuArrayGetPlane", "cuArrayGetSparseProperties", "cuCtxAttach",
    "cuCtxCreate" + "_v2", "cuCtxFromGreenCtx", "cuCtxGetCacheConfig", "cuCtxGetCurrent",
    "cuCtxGetDevice" + "_v2", "cuCtxGetExecAffinity", "cuCtxGetFlags", "cuCtxGetLimit",
    "cuCtxGetSharedMemConfig", "cuCtxPopCurrent" + "_v2", "cuDeviceCanAccessPeer", "cuDeviceGet",
    "cuDeviceGetAttribute", "cuDeviceGetCount", "cuDeviceGetDefaultMemPool",
    "cuDeviceGetExecAffinitySupport", "cuDeviceGetMemPool", "cuDeviceGetNvSciSyncAttributes",
    "cuDeviceGetP2PAttribute", "cuDeviceGetProperties", "cuDeviceGetTexture1DLinearMaxWidth",
    "cuDeviceGetUuid" + "_v2", "cuDevicePrimaryCtxRetain", "cuDeviceTotalMem" + "_v2",
    "cuDriverGetVersion", "cuEGLStreamConsumerConnect", "cuEGLStreamConsumerConnectWithFlags",
    "cuEGLStreamConsumerDisconnect", "cuEGLStreamProducerConnect", "cuEGLStreamProducerDisconnect",
    "cuEventCreate", "cuEventElapsedTime" + "_v2", "cuFuncGetAttribute", "cuFuncGetModule",
    "cuFuncGetName", "cuFuncIsLoaded", "cuGLCtxCreate" + "_v2", "cuGraphClone",
    "cuGraphConditionalHandleCreate", "cuGraphCreate", "cuGraphInstantiateWithFlags",
    "cuGraphNodeFindInClone", "cuGraphicsEGLRegisterImage", "cuGraphicsGLRegisterBuffer",
    "cuGraphicsGLRegisterImage", "cuGraphicsResourceGetMappedEglFrame",
    "cuGraphicsResourceGetMappedMipmappedArray", "cuGraphicsSubResourceGetMappedArray",
    "cuGraphicsVDPAURegisterOutputSurface", "cuGraphicsVDPAURegisterVideoSurface",
    "cuGreenCtxCreate", "cuGreenCtxStreamCreate", "cuIpcGetEventHandle", "cuIpcOpenEventHandle",
    "cuIpcOpenMemHandle" + "_v2", "cuKernelGetAttribute", "cuKernelGetFunction",
    "cuKernelGetLibrary", "cuKernelGetName", "cuLibraryGetKernelCount", "cuLibraryGetModule",
    "cuLogsCurrent", "cuMemAddressReserve", "cuMemAlloc", "cuMemAllocHost",
    "cuMemExportToShareableHandle", "cuMemGetAllocationPropertiesFromHandle",
    "cuMemHostGetDevicePointer" + "_v2", "cuMemHostGetFlags", "cuMemImportFromShareableHandle",
    "cuMemPoolExportToShareableHandle", "cuMemPoolImportFromShareableHandle", "cuMemSetMemPool",
    "cuMipmappedArrayGetLevel", "cuMipmappedArrayGetMemoryRequirements",
    "cuMipmappedArrayGetSparseProperties", "cuModuleGetFunctionCount", "cuModuleGetLoadingMode",
    "cuOccupancyAvailableDynamicSMemPerBlock", "cuOccupancyMaxActiveBlocksPerMultiprocessor",
    "cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags", "cuPointerGetAttribute",
    "cuStreamCreate", "cuStreamCreateWithPriority", "cuSurfObjectGetResourceDesc",
    "cuSurfRefGetArray", "cuTensorMapReplaceAddress", "cuTexObjectGetResourceDesc",
    "cuTexObjectGetResourceViewDesc", "cuTexObjectGetTextureDesc", "cuTexRefCreate",
    "cuTexRefGetAddress" + "_v2", "cuTexRefGetAddressMode", "cuTexRefGetArray",
    "cuTexRefGetBorderColor", "cuTexRefGetFilterMode", "cuTexRefGetFlags",
    "cuTexRefGetMaxAnisotropy", "cuTexRefGetMipmapFilterMode", "cuTexRefGetMipmapLevelBias",
    "cuTexRefGetMipmappedArray", "cuTexRefSetAddress" + "_v2", "cuThreadExchangeStreamCaptureMode",
    "cuUserObjectCreate", "cuVDPAUCtxCreate" + "_v2", "cuVDPAUGetDevice" => Out(0);
    "cuDeviceGetName", "cuDeviceGetPCIBusId", "cuLibraryEnumerateKernels", "cuMemRangeGetAttribute",
    "cuMemcpyAtoH", "cuMemcpyAtoHAsync", "cuMemcpyDtoH", "cuMemcpyDtoHAsync",
    "cuModuleEnumerateFunctions" => OutArray(0);
    "cuProfilerInitialize", "cuSignalExternalSemaphoresAsync" + "_ptsz",
    "cuWaitExternalSemaphoresAsync" + "_ptsz" => InArray(0), InArray(1);
    "cuGetProcAddress" => InArray(0), Out(1);
    "cuArray3DCreate" + "_v2", "cuArrayCreate" + "_v2", "cuGetExportTable",
    "cuImportExternalMemory", "cuImportExternalSemaphore", "cuMemGetAllocationGranularity",
    "cuMemPoolCreate", "cuMipmappedArrayCreate", "cuMulticastCreate", "cuMulticastGetGranularity",
    "cuSurfObjectCreate" => Out(0), In(1);
    "cuDeviceGetByPCIBusId", "cuLogsDumpToFile", "cuModuleLoad", "cuModuleLoadData",
    "cuModuleLoadFatBinary" => Out(0), InArray(1);
    "cuCtxGetStreamPriorityRange", "cuDeviceComputeCapability",
    "cuGLMapBufferObject", "cuGLMapBufferObjectAsync", "cuGLMapBufferObjectAsync_v2" + "_ptsz",
    "cuGLMapBufferObject_v2" + "_ptds", "cuGraphicsResourceGetMappedPointer" + "_v2",
    "cuMemAllocPitch", "cuMemGetAddressRange" + "_v2", "cuMemGetDefaultMemPool",
    "cuMemGetInfo" + "_v2", "cuMemGetMemPool", "cuOccupancyMaxPotentialBlockSize",
    "cuOccupancyMaxPotentialBlockSizeWithFlags", "cuTexRefGetFormat", "cuTexRefGetMipmapLevelClamp"
        => Out(0), Out(1);
    "cuCtxCreate_v3", "cuDevResourceGenerateDesc", "cuGLGetDevices" + "_v2" => Out(0), OutArray(1);
    "cuDeviceGetHostAtomicCapabilities", "cuDeviceGetP2PAtomicCapabilities"
        => OutArray(0), InArray(1);
    "cuDeviceGetLuid" => OutArray(0), Out(1);
    "cuEGLStreamConsumerAcquireFrame", "cuEGLStreamProducerReturnFrame" => Out(0), Out(1), Out(2);
    "cuLogsDumpToMemory" => Out(0), OutArray(1), Out(2);
    "cuTexObjectCreate" => Out(0), In(1), In(2), In(3);
    "cuDevSmResourceSplitByCount" => OutArray(0), Out(1), InArray(2), OutArray(3);
    "cuLibraryGetGlobal", "cuLibraryGetManaged", "cuModuleGetGlobal" + "_v2"
        => Out(0), Out(1), InArray(3);
    "cuGetProcAddress_v2" => InArray(0), Out(1), Out(4);
    "cuExternalMemoryGetMappedBuffer", "cuExternalMemoryGetMappedMipmappedArray", "cuMemCreate"
        => Out(0), In(2);
    "cuGraphAddChildGraphNode", "cuGraphAddEmptyNode", "cuGraphAddEventRecordNode",
    "cuGraphAddEventWaitNode", "cuLibraryGetKernel", "cuLibraryGetUnifiedFunction",
    "cuModuleGetFunction", "cuModuleGetSurfRef", "cuModuleGetTexRef" => Out(0), InArray(2);
    "cuEGLStreamConsumerReleaseFrame", "cuGraphInstantiateWithParams" + "_ptsz",
    "cuMemPoolGetAccess", "cuMemPoolImportPointer" => Out(0), Out(2);
    "cuGraphInstantiate" + "_v2" => Out(0), Out(2), OutArray(3);
    "cuGraphAddNode_v2" => Out(0), InArray(2), InArray(3), Out(5);
    "cuDevSmResourceSplit" => OutArray(0), InArray(2), OutArray(3), OutArray(5);
    "cuGraphAddHostNode", "cuGraphAddKernelNode" + "_v2",
    "cuGraphAddMemcpyNode", "cuGraphAddMemsetNode" => Out(0), InArray(2), In(4);
    "cuGraphAddNode" => Out(0), InArray(2), Out(4);
    "cuTensorMapEncodeTiled" => Out(0), In(4), In(5), In(6), In(7);
    "cuTensorMapEncodeIm2col" => Out(0), In(4), In(5), In(6), In(7), In(10);
    "cuTensorMapEncodeIm2colWide" => Out(0), In(4), In(5), In(10);
    "cuGraphHostNodeSetParams",
    "cuGraphKernelNodeSetParams" + "_v2", "cuGraphMemcpyNodeSetParams",
    "cuGraphMemsetNodeSetParams", "cuTexRefSetAddress2D" + "_v2", "cuTexRefSetAddress2D_v3"
        => In(1);
    "cuGraphDebugDotPrint", "cuGraphicsMapResources" + "_ptsz",
    "cuGraphicsUnmapResources" + "_ptsz", "cuMemPoolSetAccess", "cuMemcpyHtoD", "cuMemcpyHtoDAsync",
    "cuStreamUpdateCaptureDependencies" + "_ptsz" => InArray(1);
    "cuCheckpointProcessCheckpoint", "cuCheckpointProcessGetRestoreThreadId",
    "cuCheckpointProcessGetState", "cuCheckpointProcessLock", "cuCheckpointProcessRestore",
    "cuCheckpointProcessUnlock", "cuCtxGetApiVersion", "cuCtxGetDevResource", "cuCtxGetId",
    "cuDeviceGetDevResource", "cuFuncGetParamCount", "cuGetErrorName", "cuGetErrorString",
    "cuGraphBatchMemOpNodeGetParams", "cuGraphChildGraphNodeGetGraph",
    "cuGraphEventRecordNodeGetEvent", "cuGraphEventWaitNodeGetEvent", "cuGraphExecGetFlags",
    "cuGraphExecGetId", "cuGraphExternalSemaphoresSignalNodeGetParams",
    "cuGraphExternalSemaphoresWaitNodeGetParams", "cuGraphGetId", "cuGraphHostNodeGetParams",
    "cuGraphKernelNodeGetParams" + "_v2", "cuGraphMemAllocNodeGetParams",
    "cuGraphMemFreeNodeGetParams", "cuGraphMemcpyNodeGetParams", "cuGraphMemsetNodeGetParams",
    "cuGraphNodeGetContainingGraph", "cuGraphNodeGetLocalId", "cuGraphNodeGetParams",
    "cuGraphNodeGetToolsId", "cuGraphNodeGetType", "cuGraphNodeSetParams",
    "cuGreenCtxGetDevResource", "cuGreenCtxGetId", "cuKernelGetParamCount",
    "cuStreamEndCapture" + "_ptsz", "cuStreamGetCtx" + "_ptsz", "cuStreamGetDevResource" + "_ptsz",
    "cuStreamGetDevice" + "_ptsz", "cuStreamGetFlags" + "_ptsz", "cuStreamGetGreenCtx",
    "cuStreamGetId" + "_ptsz", "cuStreamGetPriority" + "_ptsz", "cuStreamIsCapturing" + "_ptsz",
    "cuTexRefSetBorderColor" => Out(1);
    "cuGraphAddDependencies", "cuGraphRemoveDependencies",
    "cuStreamUpdateCaptureDependencies_v2" + "_ptsz" => InArray(1), InArray(2);
    "cuCoredumpSetAttribute", "cuCoredumpSetAttributeGlobal" => InArray(1), Out(2);
    "cuDevicePrimaryCtxGetState", "cuLinkComplete", "cuStreamGetCaptureInfo" + "_ptsz",
    "cuStreamGetCtx_v2" + "_ptsz" => Out(1), Out(2);
    "cuCoredumpGetAttribute", "cuCoredumpGetAttributeGlobal", "cuGraphGetNodes",
    "cuGraphGetRootNodes", "cuGraphNodeGetDependencies", "cuGraphNodeGetDependentNodes"
        => OutArray(1), Out(2);
    "cuGraphAddDependencies_v2", "cuGraphRemoveDependencies_v2"
        => InArray(1), InArray(2), InArray(3);
    "cuGraphGetEdges", "cuGraphNodeGetDependencies_v2", "cuGraphNodeGetDependentNodes_v2"
        => OutArray(1), OutArray(2), Out(3);
    "cuGraphGetEdges_v2" => OutArray(1), OutArray(2), OutArray(3), Out(4);
    "cuStreamGetCaptureInfo_v2" + "_ptsz" => Out(1), Out(2), Out(3), Out(4), Out(5);
    "cuStreamGetCaptureInfo_v3" + "_ptsz" => Out(1), Out(2), Out(3), Out(4), Out(5), Out(6);
    "cuDeviceSetGraphMemAttribute", "cuGraphExecHostNodeSetParams",
    "cuGraphExecKernelNodeSetParams" + "_v2", "cuGraphExecMemcpyNodeSetParams",
    "cuGraphExecMemsetNodeSetParams", "cuGraphKernelNodeSetAttribute", "cuMemPoolSetAttribute",
    "cuStreamSetAttribute" + "_ptsz" => In(2);
    "cuMemcpyHtoA", "cuMemcpyHtoAAsync", "cuParamSetv" => InArray(2);
    "cuCoredumpRegisterCompleteCallback", "cuCoredumpRegisterStartCallback",
    "cuDeviceGetGraphMemAttribute", "cuGraphExecNodeSetParams", "cuGraphExecUpdate_v2",
    "cuGraphKernelNodeGetAttribute", "cuGraphNodeGetEnabled", "cuLogsRegisterCallback",
    "cuMemPoolGetAttribute", "cuStreamGetAttribute" + "_ptsz" => Out(2);
    "cuStreamBeginCaptureToGraph" + "_ptsz" => InArray(2), InArray(3);
    "cuFuncGetParamInfo", "cuGraphExecUpdate", "cuKernelGetParamInfo" => Out(2), Out(3);
    "cuDeviceRegisterAsyncNotification" => Out(3);

    // The arguments of these contain further pointers.
    "cuPointerGetAttributes" => InArray(1), InArray(2), Each(2, 0);
    "cuMemRangeGetAttributes" => InArray(0), InArray(1), InArray(2), Each(0, 3);
    "cuModuleLoadDataEx" => Out(0), InArray(1), InArray(3), OutArray(4), Each(4, 2);
    "cuLibraryLoadData", "cuLibraryLoadFromFile"
        => Out(0), InArray(1), InArray(2), OutArray(3), Each(3, 4), InArray(5), OutArray(6);
    "cuLinkAddFile" + "_v2" => InArray(2), InArray(4), OutArray(5), Each(5, 3);
    "cuLinkAddData" + "_v2" => InArray(2), InArray(4), InArray(6), OutArray(7), Each(7, 5);
    "cuLinkCreate" + "_v2" => InArray(1), OutArray(2), Each(2, 0), Out(3);
    "cuCtxCreate_v4" => Out(0), Out(1), Inner(1, 0);
    "cuOccupancyMaxActiveClusters", "cuOccupancyMaxPotentialClusterSize"
        => Out(0), In(2), Inner(2, 40);
    "cuGraphAddMemAllocNode" => Out(0), InArray(2), Out(4), Inner(4, 88);
    "cuGraphAddBatchMemOpNode" => Out(0), InArray(2), In(4), Inner(4, 16);
    "cuGraphBatchMemOpNodeSetParams" => In(1), Inner(1, 16);
    "cuGraphExecBatchMemOpNodeSetParams" => In(2), Inner(2, 16);
    "cuGraphAddExternalSemaphoresSignalNode", "cuGraphAddExternalSemaphoresWaitNode"
        => Out(0), InArray(2), In(4), Inner(4, 0), Inner(4, 8);
    "cuGraphExternalSemaphoresSignalNodeSetParams", "cuGraphExternalSemaphoresWaitNodeSetParams"
        => In(1), Inner(1, 0), Inner(1, 8);
    "cuGraphExecExternalSemaphoresSignalNodeSetParams",
    "cuGraphExecExternalSemaphoresWaitNodeSetParams" => In(2), Inner(2, 0), Inner(2, 8);
};
