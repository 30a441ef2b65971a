//! The HIP runtime API's rows of the table. A `dim3` passed by value takes two words; a larger
//! structure goes to the stack whole.

use super::Direction::{DeviceToDevice, DeviceToHost, HostToDevice, Kind as ByKind};
use super::Memory::{Device, Managed, Pinned};
use super::Op::*;
use super::Operand::{Grown, Pointer, Struct};
use super::When::{DefaultStream, InStream, Later};
use super::rows::*;
use super::{
    Arg, Awaited, Function, Geometry, KernelNode, Kind, Lifetime, Module, Node,
    Observation as Seen, Op, Operand, Place, Query as Ask, Target, Teardown as End,
};

/// `hipKernelNodeParams`.
const KERNEL_NODE: &KernelNode = &KernelNode { size: 64, kernel: &[24], params: 48, extra: 16 };
const KERNEL: Node = Node::Kernel(KERNEL_NODE);
const TAGGED: Node = Node::Tagged { kernel: KERNEL_NODE, operations: Some(14) };

/// `hip_Memcpy2D`.
const fn plane(arg: Arg) -> Operand {
    Struct { arg, size: 128 }
}

/// `hipMemcpy3DParms`.
const fn volume(arg: Arg) -> Operand {
    Struct { arg, size: 160 }
}

/// `HIP_MEMCPY3D`, whose fields were widened in ROCm 6.
const fn driver_volume(arg: Arg) -> Operand {
    Grown { arg, size: 128, max: 184 }
}

/// `hipMemsetParams`, or the shorter `HIP_MEMSET_NODE_PARAMS` that some versions take.
const fn memset_node(arg: Arg) -> Operand {
    Grown { arg, size: 40, max: 48 }
}

const fn to_symbol(stream: Option<Arg>) -> Op {
    Copy { direction: ByKind(4), dst: None, src: Some(1), size: 2, stream }
}

const fn from_symbol(stream: Option<Arg>) -> Op {
    Copy { direction: ByKind(4), dst: Some(0), src: None, size: 2, stream }
}

/// The width, the height and the kind follow each other.
const fn pitched(dst: Option<Arg>, src: Option<Arg>, width: Arg, stream: Option<Arg>) -> Op {
    CopyPitched { direction: ByKind(width + 2), dst, src, width, height: width + 1, stream }
}

pub(super) const FUNCTIONS: &[Function] = table! {
    "hipMalloc", "hipExtMallocWithFlags" => Alloc { memory: Device, out: 0, size: 1 };
    "hipMallocAsync", "hipMallocFromPoolAsync"
        => Alloc { memory: Device, out: 0, size: 1 }, lifetime: Lifetime::Pool;
    "hipMallocManaged" => Alloc { memory: Managed, out: 0, size: 1 };
    "hipHostMalloc", "hipHostAlloc", "hipMallocHost", "hipMemAllocHost"
        => Alloc { memory: Pinned, out: 0, size: 1 };
    "hipMallocPitch", "hipMemAllocPitch" => AllocPitched { out: 0, pitch_out: 1, height: 3 };
    "hipMalloc3D" => AllocVolume { out: 0, height: 7, depth: 8 };
    "hipMemCreate" => AllocOpaque { size: Some(1) };
    "hipMallocArray", "hipMalloc3DArray", "hipArrayCreate", "hipArray3DCreate"
        => AllocOpaque { size: None };
    // Each of these frees every kind of memory.
    "hipFree", "hipFreeAsync", "hipHostFree", "hipFreeHost" => Free { pointer: 0, host: false };
    "hipMemMap" => Map { memory: Device, pointer: 0, size: 1 }, lifetime: Lifetime::Mapping;
    "hipHostRegister" => Map { memory: Pinned, pointer: 0, size: 1 };
    "hipMemUnmap" => Unmap { pointer: 0, size: Some(1) };
    "hipHostUnregister" => Unmap { pointer: 0, size: None };

    "hipMemcpy" / "_spt" => copy(ByKind(3), None);
    "hipMemcpyAsync" / "_spt" => copy(ByKind(3), Some(4));
    "hipMemcpyWithStream" => copy(ByKind(3), Some(4)), blocking: true;
    "hipMemcpyHtoD" => copy(HostToDevice, None);
    "hipMemcpyHtoDAsync" => copy(HostToDevice, Some(3));
    "hipMemcpyDtoH" => copy(DeviceToHost, None);
    "hipMemcpyDtoHAsync" => copy(DeviceToHost, Some(3));
    "hipMemcpyDtoD" => copy(DeviceToDevice, None);
    "hipMemcpyDtoDAsync" => copy(DeviceToDevice, Some(3));
    "hipMemcpyPeer" => peer(None);
    "hipMemcpyPeerAsync" => peer(Some(5));
    "hipMemcpyToSymbol" / "_spt" => to_symbol(None);
    "hipMemcpyToSymbolAsync" / "_spt" => to_symbol(Some(5));
    "hipMemcpyFromSymbol" / "_spt" => from_symbol(None);
    "hipMemcpyFromSymbolAsync" / "_spt" => from_symbol(Some(5));
    "hipMemcpyHtoA" => to_array(HostToDevice, None);
    "hipMemcpyHtoAAsync" => to_array(HostToDevice, Some(4));
    "hipMemcpyDtoA" => to_array(DeviceToDevice, None);
    "hipMemcpyAtoH" => from_array(DeviceToHost, None);
    "hipMemcpyAtoHAsync" => from_array(DeviceToHost, Some(4));
    "hipMemcpyAtoD" => from_array(DeviceToDevice, None);
    "hipMemcpyAtoA" => BETWEEN_ARRAYS;
    "hipMemcpyToArray" => Copy { direction: ByKind(5), dst: None, src: Some(3), size: 4, stream: None };
    "hipMemcpyFromArray" / "_spt"
        => Copy { direction: ByKind(5), dst: Some(0), src: None, size: 4, stream: None };
    "hipMemcpy2D" / "_spt" => pitched(Some(0), Some(2), 4, None);
    "hipMemcpy2DAsync" / "_spt" => pitched(Some(0), Some(2), 4, Some(7));
    "hipMemcpy2DToArray" / "_spt" => pitched(None, Some(3), 5, None);
    "hipMemcpy2DToArrayAsync" / "_spt" => pitched(None, Some(3), 5, Some(8));
    "hipMemcpy2DFromArray" / "_spt" => pitched(Some(0), None, 5, None);
    "hipMemcpy2DFromArrayAsync" / "_spt" => pitched(Some(0), None, 5, Some(8));
    "hipMemcpy2DArrayToArray" => pitched(None, None, 6, None);
    "hipMemcpyParam2D", "hipDrvMemcpy2DUnaligned"
        => uses!(plane(0); DefaultStream), kind: Some(Kind::Copy);
    "hipMemcpyParam2DAsync" => uses!(plane(0); InStream(1)), kind: Some(Kind::Copy);
    "hipMemcpy3D" / "_spt" => uses!(volume(0); DefaultStream), kind: Some(Kind::Copy);
    "hipMemcpy3DAsync" / "_spt" => uses!(volume(0); InStream(1)), kind: Some(Kind::Copy);
    "hipDrvMemcpy3D" => uses!(driver_volume(0); DefaultStream), kind: Some(Kind::Copy);
    "hipDrvMemcpy3DAsync" => uses!(driver_volume(0); InStream(1)), kind: Some(Kind::Copy);

    "hipMemset" / "_spt", "hipMemsetD8" => memset(1, None);
    "hipMemsetD16" => memset(2, None);
    "hipMemsetD32" => memset(4, None);
    "hipMemsetAsync" / "_spt", "hipMemsetD8Async" => memset(1, Some(3));
    "hipMemsetD16Async" => memset(2, Some(3));
    "hipMemsetD32Async" => memset(4, Some(3));
    "hipMemset2D" / "_spt", "hipMemsetD2D8" => memset_2d(1, None);
    "hipMemsetD2D16" => memset_2d(2, None);
    "hipMemsetD2D32" => memset_2d(4, None);
    "hipMemset2DAsync" / "_spt", "hipMemsetD2D8Async" => memset_2d(1, Some(5));
    "hipMemsetD2D16Async" => memset_2d(2, Some(5));
    "hipMemsetD2D32Async" => memset_2d(4, Some(5));
    "hipMemset3D" / "_spt" => uses!(Pointer(6); DefaultStream), kind: Some(Kind::Memset);
    "hipMemset3DAsync" / "_spt" => uses!(Pointer(6); InStream(1)), kind: Some(Kind::Memset);

    "hipLaunchKernel" / "_spt", "hipExtLaunchKernel", "hipLaunchCooperativeKernel" / "_spt"
        => Launch {
            kernel: 0, stream: Place::Arg(7), params: 5, extra: None, geometry: Geometry::Dim3,
        };
    "hipModuleLaunchKernel" => launch(Geometry::Words, Some(10));
    "hipExtModuleLaunchKernel", "hipHccModuleLaunchKernel",
    "_Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j",
    "_Z24hipHccModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_"
        => launch(Geometry::Threads, Some(10));
    "hipModuleLaunchCooperativeKernel" => launch(Geometry::Words, None);
    "hipLaunchByPtr", "hipLaunchCooperativeKernelMultiDevice", "hipExtLaunchMultiKernelMultiDevice",
    "hipModuleLaunchCooperativeKernelMultiDevice", "hipLaunchKernelExC", "hipDrvLaunchKernelEx"
        => LaunchIndirect;
    "hipLaunchHostFunc" / "_spt" => HostFunction { with_status: false };
    "hipStreamAddCallback" / "_spt" => HostFunction { with_status: true };
    "hipGraphAddHostNode" => HostNode { params: 4 };
    "hipGraphHostNodeGetParams" => ReadNode { params: 1, at: 0 };
    "hipGraphHostNodeSetParams" => HostNode { params: 1 };
    "hipGraphExecHostNodeSetParams" => HostNode { params: 2 };

    "hipGraphLaunch" / "_spt" => GraphLaunch { stream: 1 };
    "hipGraphAddKernelNode" => GraphNode { node: KERNEL, params: 4 };
    "hipGraphKernelNodeSetParams" => GraphNode { node: KERNEL, params: 1 };
    "hipGraphExecKernelNodeSetParams" => GraphNode { node: KERNEL, params: 2 };
    "hipGraphAddNode" => GraphNode { node: TAGGED, params: 4 };
    "hipGraphNodeSetParams" => GraphNode { node: TAGGED, params: 1 };
    "hipGraphExecNodeSetParams" => GraphNode { node: TAGGED, params: 2 };
    "hipGraphAddMemcpyNode" => uses!(volume(4); Later);
    "hipGraphMemcpyNodeSetParams" => uses!(volume(1); Later);
    "hipGraphExecMemcpyNodeSetParams" => uses!(volume(2); Later);
    "hipDrvGraphAddMemcpyNode" => uses!(driver_volume(4); Later);
    "hipDrvGraphMemcpyNodeSetParams" => uses!(driver_volume(1); Later);
    "hipDrvGraphExecMemcpyNodeSetParams" => uses!(driver_volume(2); Later);
    // A symbol in place of a pointer is never in the arena, so the three forms share a row.
    "hipGraphAddMemcpyNode1D", "hipGraphAddMemcpyNodeFromSymbol", "hipGraphAddMemcpyNodeToSymbol"
        => uses!(Pointer(4), Pointer(5); Later);
    "hipGraphMemcpyNodeSetParams1D", "hipGraphMemcpyNodeSetParamsFromSymbol",
    "hipGraphMemcpyNodeSetParamsToSymbol" => uses!(Pointer(1), Pointer(2); Later);
    "hipGraphExecMemcpyNodeSetParams1D", "hipGraphExecMemcpyNodeSetParamsFromSymbol",
    "hipGraphExecMemcpyNodeSetParamsToSymbol" => uses!(Pointer(2), Pointer(3); Later);
    "hipGraphAddMemsetNode", "hipDrvGraphAddMemsetNode" => uses!(memset_node(4); Later);
    "hipGraphMemsetNodeSetParams" => uses!(memset_node(1); Later);
    "hipGraphExecMemsetNodeSetParams", "hipDrvGraphExecMemsetNodeSetParams"
        => uses!(memset_node(2); Later);
    "hipGraphAddBatchMemOpNode" => uses!(Operand::node_operations(4, 0); Later);
    "hipGraphBatchMemOpNodeSetParams" => uses!(Operand::node_operations(1, 0); Later);
    "hipGraphExecBatchMemOpNodeSetParams" => uses!(Operand::node_operations(2, 0); Later);

    "hipStreamWriteValue32", "hipStreamWriteValue64", "hipStreamWaitValue32", "hipStreamWaitValue64"
        => uses!(Pointer(1); InStream(0));
    "hipStreamBatchMemOp" => uses!(array(2, 1, 48); InStream(0));
    "hipCreateTextureObject" => uses!(Struct { arg: 1, size: 64 }; Later);
    "hipTexObjectCreate" => uses!(Struct { arg: 1, size: 144 }; Later);
    "hipBindTexture", "hipBindTexture2D", "hipTexRefSetAddress", "hipTexRefSetAddress2D"
        => uses!(Pointer(2); Later);

    "hipDeviceSynchronize" => Wait, awaited: Some(Awaited::Context(None));
    "hipStreamSynchronize" / "_spt" => Wait, awaited: Some(Awaited::Stream(0));
    "hipEventSynchronize" => Wait, awaited: Some(Awaited::Event);
    "hipStreamQuery" / "_spt", "hipEventQuery" => Poll;
    "hipMemPrefetchAsync" => Prefetch { pointer: 0, size: 1, to: Target::Device };
    "hipMemPrefetchAsync_v2" => Prefetch { pointer: 0, size: 1, to: Target::Location };
    "hipMemAdvise" => Advise { pointer: 0, size: 1, to: Target::Device };
    "hipMemAdvise_v2" => Advise { pointer: 0, size: 1, to: Target::Location };
    "hipStreamAttachMemAsync" => Advise { pointer: 1, size: 2, to: Target::Stream };

    "hipModuleLoad" => Load { out: 0, module: Module::File(1) };
    "hipModuleLoadData", "hipModuleLoadDataEx" => Load { out: 0, module: Module::Image(1) };
    "hipModuleGetFunction" => KernelByName { out: 0, module: 1, name: 2 };
    "hipGetFuncBySymbol" => KernelByHandle { out: 0, kernel: 1 };
    "__hipRegisterFunction" => KernelRegister { kernel: 1, name: 3 };
    "hipModuleUnload" => Unload;
    "__hipUnregisterFatBinary" => Unregister;
    "hipDeviceReset" => Teardown(End::Current);
    "hipStreamDestroy" => StreamDestroy;
    "hipStreamBeginCapture" / "_spt", "hipStreamBeginCaptureToGraph" => BeginCapture;

    "hipPointerGetAttribute" => Query(Ask::Attribute);
    "hipDrvPointerGetAttributes" => Query(Ask::Attributes);
    "hipPointerGetAttributes" => Query(Ask::Summary);
    "hipPointerSetAttribute" => Query(Ask::SetAttribute);
    "hipMemGetAddressRange" => Query(Ask::AddressRange);
    "hipMemPtrGetInfo" => Query(Ask::Size);
    "hipHostGetDevicePointer" => Query(Ask::DevicePointer);
    "hipHostGetFlags" => Query(Ask::HostFlags);
    "hipMemRangeGetAttribute" => Query(Ask::RangeAttribute);
    "hipMemRangeGetAttributes" => Query(Ask::RangeAttributes);

    "hipSetDevice" => Observed(Seen::SetDevice);
    "hipDevicePrimaryCtxRetain" => Observed(Seen::NewContext { device: 1, primary: true });
    "hipCtxCreate" => Observed(Seen::NewContext { device: 2, primary: false });
    "hipCtxSetCurrent" => Observed(Seen::SetContext);
    "hipCtxPushCurrent" => Observed(Seen::PushContext);
    "hipCtxPopCurrent" => Observed(Seen::PopContext);
    "hipStreamCreate", "hipStreamCreateWithFlags", "hipStreamCreateWithPriority",
    "hipExtStreamCreateWithCUMask" => Observed(Seen::NewHandle(Kind::Stream));
    "hipStreamWaitEvent" / "_spt", "hipEventRecord" / "_spt"
        => Observed(Seen::Handle(Kind::Stream));
    "hipGraphInstantiate", "hipGraphInstantiateWithFlags", "hipGraphInstantiateWithParams"
        => Observed(Seen::NewHandle(Kind::Graph));
    "hipStreamEndCapture" / "_spt", "hipGraphExecUpdate", "hipGraphUpload", "hipGraphExecDestroy"
        => Observed(Seen::Handle(Kind::Graph));
    "hipMemPoolCreate", "hipMemAddressReserve" => Observed(Seen::NewHandle(Kind::Alloc));
    "hipMemImportFromShareableHandle" => Observed(Seen::ImportMemory);
    "hipMemRetainAllocationHandle" => Observed(Seen::RetainMemory);
    "hipMemRelease" => Observed(Seen::ReleaseMemory);
    "hipMemPoolDestroy", "hipMemPoolTrimTo", "hipMemAddressFree", "hipFreeArray",
    "hipArrayDestroy" => Observed(Seen::Handle(Kind::Free));
};
