//! The CUDA driver API's rows of the table.
//!
//! Symbols from before CUDA 3.2 take 32-bit device addresses, which cannot name managed memory.

use super::Direction::{DeviceToDevice, DeviceToHost, HostToDevice, Unified};
use super::Memory::{Device, Managed, Pinned};
use super::Op::*;
use super::Operand::{Pointer, Struct};
use super::Staging::{In, Index};
use super::When::{InStream, Later};
use super::rows::*;
use super::{
    Arg, Awaited, Function, Geometry, KernelNode, Kind, Lifetime, Node, Observation as Seen, Op,
    Operand, Place, Query as Ask, Shape, ShapeEnd, Target, Teardown as End,
};

/// `CUDA_MEMCPY2D`.
const PLANE: &Shape = &Shape {
    size: 128,
    src: ShapeEnd { memory_type: 16, host: 24, device: 32 },
    dst: ShapeEnd { memory_type: 72, host: 80, device: 88 },
    width: 112,
    height: 120,
    depth: None,
};

/// `CUDA_MEMCPY3D` and `CUDA_MEMCPY3D_PEER`.
const VOLUME: &Shape = &Shape {
    size: 200,
    src: ShapeEnd { memory_type: 32, host: 40, device: 48 },
    dst: ShapeEnd { memory_type: 120, host: 128, device: 136 },
    width: 176,
    height: 184,
    depth: Some(192),
};

/// `CUDA_KERNEL_NODE_PARAMS`: its first version, and the later ones, which can name a `CUkernel`.
const KERNEL_V1: Node = Node::Kernel(&KernelNode { size: 56, kernel: &[0], params: 40, extra: 48 });
const KERNEL_NODE: &KernelNode = &KernelNode { size: 72, kernel: &[0, 56], params: 40, extra: 48 };
const KERNEL: Node = Node::Kernel(KERNEL_NODE);
const TAGGED: Node = Node::Tagged { kernel: KERNEL_NODE, operations: Some(12) };

/// `CUmemcpyAttributes`.
const ATTRIBUTES_LEN: u16 = 24;

const fn volume(arg: Arg) -> Operand {
    Struct { arg, size: VOLUME.size }
}

/// `CUDA_MEMSET_NODE_PARAMS`.
const fn memset_node(arg: Arg) -> Operand {
    Struct { arg, size: 40 }
}

pub(super) const FUNCTIONS: &[Function] = table! {
    "cuMemAlloc_v2" => Alloc { memory: Device, out: 0, size: 1 };
    "cuMemAllocAsync" / "_ptsz", "cuMemAllocFromPoolAsync" / "_ptsz"
        => Alloc { memory: Device, out: 0, size: 1 }, lifetime: Lifetime::Pool;
    "cuMemAllocManaged" => Alloc { memory: Managed, out: 0, size: 1 };
    "cuMemAllocHost_v2", "cuMemHostAlloc" => Alloc { memory: Pinned, out: 0, size: 1 };
    "cuMemAllocPitch_v2" => AllocPitched { out: 0, pitch_out: 1, height: 3 };
    "cuMemCreate" => AllocOpaque { size: Some(1) };
    "cuArrayCreate_v2", "cuArray3DCreate_v2", "cuMipmappedArrayCreate" => AllocOpaque { size: None };
    "cuMemFree_v2", "cuMemFreeAsync" / "_ptsz" => Free { pointer: 0, host: false };
    "cuMemFreeHost" => Free { pointer: 0, host: true };
    "cuMemMap" => Map { memory: Device, pointer: 0, size: 1 }, lifetime: Lifetime::Mapping;
    "cuMemHostRegister" + "_v2" => Map { memory: Pinned, pointer: 0, size: 1 };
    "cuMemUnmap" => Unmap { pointer: 0, size: Some(1) };
    "cuMemHostUnregister" => Unmap { pointer: 0, size: None };

    "cuMemcpy" / "_ptds" => copy(Unified, None);
    "cuMemcpyAsync" / "_ptsz" => copy(Unified, Some(3));
    "cuMemcpyWithAttributesAsync" / "_ptsz"
        => copy(Unified, Some(4)), staging: &[In { arg: 3, count: None, size: ATTRIBUTES_LEN }];
    "cuMemcpyHtoD_v2" / "_ptds" => copy(HostToDevice, None);
    "cuMemcpyHtoDAsync_v2" / "_ptsz" => copy(HostToDevice, Some(3));
    "cuMemcpyDtoH_v2" / "_ptds" => copy(DeviceToHost, None);
    "cuMemcpyDtoHAsync_v2" / "_ptsz" => copy(DeviceToHost, Some(3));
    "cuMemcpyDtoD_v2" / "_ptds" => copy(DeviceToDevice, None);
    "cuMemcpyDtoDAsync_v2" / "_ptsz" => copy(DeviceToDevice, Some(3));
    "cuMemcpyPeer" / "_ptds" => peer(None);
    "cuMemcpyPeerAsync" / "_ptsz" => peer(Some(5));
    "cuMemcpyHtoA_v2" / "_ptds" => to_array(HostToDevice, None);
    "cuMemcpyHtoAAsync_v2" / "_ptsz" => to_array(HostToDevice, Some(4));
    "cuMemcpyDtoA_v2" / "_ptds" => to_array(DeviceToDevice, None);
    "cuMemcpyAtoH_v2" / "_ptds" => from_array(DeviceToHost, None);
    "cuMemcpyAtoHAsync_v2" / "_ptsz" => from_array(DeviceToHost, Some(4));
    "cuMemcpyAtoD_v2" / "_ptds" => from_array(DeviceToDevice, None);
    "cuMemcpyAtoA_v2" / "_ptds" => BETWEEN_ARRAYS;
    "cuMemcpy2D_v2" / "_ptds", "cuMemcpy2DUnaligned_v2" / "_ptds"
        => CopyShaped { shape: PLANE, params: 0, stream: None };
    "cuMemcpy2DAsync_v2" / "_ptsz" => CopyShaped { shape: PLANE, params: 0, stream: Some(1) };
    "cuMemcpy3D_v2" / "_ptds", "cuMemcpy3DPeer" / "_ptds"
        => CopyShaped { shape: VOLUME, params: 0, stream: None };
    "cuMemcpy3DAsync_v2" / "_ptsz", "cuMemcpy3DPeerAsync" / "_ptsz"
        => CopyShaped { shape: VOLUME, params: 0, stream: Some(1) };
    "cuMemcpyBatchAsync" / "_ptsz"
        => CopyBatch { dsts: 0, srcs: 1, sizes: 2, count: 3, stream: 8 },
        staging: &[values(4, 6, ATTRIBUTES_LEN), values(5, 6, 8), Index(7)];
    "cuMemcpyBatchAsync_v2" / "_ptsz"
        => CopyBatch { dsts: 0, srcs: 1, sizes: 2, count: 3, stream: 7 },
        staging: &[values(4, 6, ATTRIBUTES_LEN), values(5, 6, 8)];
    "cuMemcpy3DBatchAsync" / "_ptsz"
        => uses!(array(1, 0, 112); InStream(4)), kind: Some(Kind::Copy), staging: &[Index(2)];
    "cuMemcpy3DBatchAsync_v2" / "_ptsz"
        => uses!(array(1, 0, 112); InStream(3)), kind: Some(Kind::Copy);
    "cuMemcpy3DWithAttributesAsync" / "_ptsz"
        => uses!(Struct { arg: 0, size: 112 }; InStream(2)), kind: Some(Kind::Copy);
    "cuMemBatchDecompressAsync" / "_ptsz"
        => uses!(array(0, 1, 64); InStream(4)), staging: &[Index(3)];

    "cuMemsetD8_v2" / "_ptds" => memset(1, None);
    "cuMemsetD16_v2" / "_ptds" => memset(2, None);
    "cuMemsetD32_v2" / "_ptds" => memset(4, None);
    "cuMemsetD8Async" / "_ptsz" => memset(1, Some(3));
    "cuMemsetD16Async" / "_ptsz" => memset(2, Some(3));
    "cuMemsetD32Async" / "_ptsz" => memset(4, Some(3));
    "cuMemsetD2D8_v2" / "_ptds" => memset_2d(1, None);
    "cuMemsetD2D16_v2" / "_ptds" => memset_2d(2, None);
    "cuMemsetD2D32_v2" / "_ptds" => memset_2d(4, None);
    "cuMemsetD2D8Async" / "_ptsz" => memset_2d(1, Some(5));
    "cuMemsetD2D16Async" / "_ptsz" => memset_2d(2, Some(5));
    "cuMemsetD2D32Async" / "_ptsz" => memset_2d(4, Some(5));

    "cuLaunchKernel" / "_ptsz" => launch(Geometry::Words, Some(10));
    "cuLaunchKernelEx" / "_ptsz" => Launch {
        kernel: 1, stream: Place::Field { arg: 0, offset: 32 }, params: 2, extra: Some(3),
        geometry: Geometry::Config,
    };
    "cuLaunchCooperativeKernel" / "_ptsz" => launch(Geometry::Words, None);
    "cuLaunch", "cuLaunchGrid", "cuLaunchGridAsync", "cuLaunchCooperativeKernelMultiDevice"
        => LaunchIndirect;
    "cuLaunchHostFunc" / "_ptsz", "cuLaunchHostFunc_v2" / "_ptsz" => HostFunction { with_status: false };
    "cuStreamAddCallback" / "_ptsz" => HostFunction { with_status: true };
    "cuGraphAddHostNode" => HostNode { params: 4 };
    "cuGraphHostNodeGetParams" => ReadNode { params: 1, at: 0 };
    "cuGraphNodeGetParams" => ReadNode { params: 1, at: 16 };
    "cuGraphHostNodeSetParams" => HostNode { params: 1 };
    "cuGraphExecHostNodeSetParams" => HostNode { params: 2 };

    "cuGraphLaunch" / "_ptsz" => GraphLaunch { stream: 1 };
    "cuGraphAddKernelNode" => GraphNode { node: KERNEL_V1, params: 4 };
    "cuGraphKernelNodeSetParams" => GraphNode { node: KERNEL_V1, params: 1 };
    "cuGraphExecKernelNodeSetParams" => GraphNode { node: KERNEL_V1, params: 2 };
    "cuGraphAddKernelNode_v2" => GraphNode { node: KERNEL, params: 4 };
    "cuGraphKernelNodeSetParams_v2" => GraphNode { node: KERNEL, params: 1 };
    "cuGraphExecKernelNodeSetParams_v2" => GraphNode { node: KERNEL, params: 2 };
    "cuGraphAddMemcpyNode" => uses!(volume(4); Later);
    "cuGraphMemcpyNodeSetParams" => uses!(volume(1); Later);
    "cuGraphExecMemcpyNodeSetParams" => uses!(volume(2); Later);
    "cuGraphAddMemsetNode" => uses!(memset_node(4); Later);
    "cuGraphMemsetNodeSetParams" => uses!(memset_node(1); Later);
    "cuGraphExecMemsetNodeSetParams" => uses!(memset_node(2); Later);
    "cuGraphAddNode" => GraphNode { node: TAGGED, params: 4 };
    "cuGraphAddNode_v2" => GraphNode { node: TAGGED, params: 5 };
    "cuGraphNodeSetParams" => GraphNode { node: TAGGED, params: 1 };
    "cuGraphExecNodeSetParams" => GraphNode { node: TAGGED, params: 2 };
    "cuGraphAddBatchMemOpNode" => uses!(Operand::node_operations(4, 0); Later);
    "cuGraphBatchMemOpNodeSetParams" => uses!(Operand::node_operations(1, 0); Later);
    "cuGraphExecBatchMemOpNodeSetParams"
        => uses!(Operand::node_operations(2, 0); Later);

    "cuStreamWriteValue32" / "_ptsz", "cuStreamWriteValue32_v2" / "_ptsz",
    "cuStreamWriteValue64" / "_ptsz", "cuStreamWriteValue64_v2" / "_ptsz",
    "cuStreamWaitValue32" / "_ptsz", "cuStreamWaitValue32_v2" / "_ptsz",
    "cuStreamWaitValue64" / "_ptsz", "cuStreamWaitValue64_v2" / "_ptsz"
        => uses!(Pointer(1); InStream(0));
    "cuStreamBatchMemOp" / "_ptsz", "cuStreamBatchMemOp_v2" / "_ptsz"
        => uses!(array(2, 1, 48); InStream(0));
    "cuTexObjectCreate" => uses!(Struct { arg: 1, size: 144 }; Later);
    "cuTexRefSetAddress_v2", "cuTexRefSetAddress2D_v2", "cuTexRefSetAddress2D_v3"
        => uses!(Pointer(2); Later);
    "cuTensorMapEncodeTiled", "cuTensorMapEncodeIm2col", "cuTensorMapEncodeIm2colWide"
        => uses!(Pointer(3); Later);
    "cuTensorMapReplaceAddress" => uses!(Pointer(1); Later);

    "cuCtxSynchronize" => Wait, awaited: Some(Awaited::Context(None));
    "cuCtxSynchronize_v2" => Wait, awaited: Some(Awaited::Context(Some(0)));
    "cuStreamSynchronize" / "_ptsz" => Wait, awaited: Some(Awaited::Stream(0));
    "cuEventSynchronize" => Wait, awaited: Some(Awaited::Event);
    "cuStreamQuery" / "_ptsz", "cuEventQuery" => Poll;
    "cuMemPrefetchAsync" / "_ptsz" => Prefetch { pointer: 0, size: 1, to: Target::Device };
    "cuMemPrefetchAsync_v2" / "_ptsz" => Prefetch { pointer: 0, size: 1, to: Target::Location };
    "cuMemAdvise" => Advise { pointer: 0, size: 1, to: Target::Device };
    "cuMemAdvise_v2" => Advise { pointer: 0, size: 1, to: Target::Location };
    "cuStreamAttachMemAsync" / "_ptsz" => Advise { pointer: 1, size: 2, to: Target::Stream };
    "cuMemPrefetchBatchAsync" / "_ptsz", "cuMemDiscardAndPrefetchBatchAsync" / "_ptsz"
        => HintBatch { prefetch: true },
        staging: &[values(0, 2, 8), values(1, 2, 8), values(3, 5, 8), values(4, 5, 8)];
    "cuMemDiscardBatchAsync" / "_ptsz"
        => HintBatch { prefetch: false }, staging: &[values(0, 2, 8), values(1, 2, 8)];

    "cuModuleGetFunction", "cuLibraryGetKernel" => KernelByName { out: 0, module: 1, name: 2 };
    "cuKernelGetFunction" => KernelByHandle { out: 0, kernel: 1 };
    "cuModuleUnload", "cuLibraryUnload" => Unload;
    "cuCtxDestroy" + "_v2" => Teardown(End::Context);
    "cuDevicePrimaryCtxReset" + "_v2" => Teardown(End::Reset);
    "cuDevicePrimaryCtxRelease" + "_v2" => Teardown(End::Release);
    "cuStreamDestroy" + "_v2" => StreamDestroy;
    "cuStreamBeginCapture" / "_ptsz", "cuStreamBeginCapture_v2" / "_ptsz",
    "cuStreamBeginCaptureToGraph" / "_ptsz" => BeginCapture;

    "cuPointerGetAttribute" => Query(Ask::Attribute);
    "cuPointerGetAttributes" => Query(Ask::Attributes);
    "cuPointerSetAttribute" => Query(Ask::SetAttribute);
    "cuMemGetAddressRange_v2" => Query(Ask::AddressRange);
    "cuMemRangeGetAttribute" => Query(Ask::RangeAttribute);
    "cuMemRangeGetAttributes" => Query(Ask::RangeAttributes);

    "cuDevicePrimaryCtxRetain" => Observed(Seen::NewContext { device: 1, primary: true });
    "cuCtxCreate" + "_v2" => Observed(Seen::NewContext { device: 2, primary: false });
    "cuCtxCreate_v3" => Observed(Seen::NewContext { device: 4, primary: false });
    "cuCtxCreate_v4" => Observed(Seen::NewContext { device: 3, primary: false });
    "cuCtxSetCurrent" => Observed(Seen::SetContext);
    "cuCtxPushCurrent" + "_v2" => Observed(Seen::PushContext);
    "cuCtxPopCurrent" + "_v2" => Observed(Seen::PopContext);
    "cuStreamCreate", "cuStreamCreateWithPriority", "cuGreenCtxStreamCreate"
        => Observed(Seen::NewHandle(Kind::Stream));
    "cuStreamWaitEvent" / "_ptsz", "cuEventRecord" / "_ptsz", "cuEventRecordWithFlags" / "_ptsz"
        => Observed(Seen::Handle(Kind::Stream));
    "cuGraphInstantiate" + "_v2", "cuGraphInstantiateWithFlags",
    "cuGraphInstantiateWithParams" / "_ptsz" => Observed(Seen::NewHandle(Kind::Graph));
    "cuStreamEndCapture" / "_ptsz", "cuGraphExecUpdate" + "_v2", "cuGraphUpload" / "_ptsz",
    "cuGraphExecDestroy" => Observed(Seen::Handle(Kind::Graph));
    "cuMemPoolCreate", "cuMemAddressReserve" => Observed(Seen::NewHandle(Kind::Alloc));
    "cuMemImportFromShareableHandle", "cuMulticastCreate" => Observed(Seen::ImportMemory);
    "cuMemRetainAllocationHandle" => Observed(Seen::RetainMemory);
    "cuMemRelease" => Observed(Seen::ReleaseMemory);
    "cuMemPoolDestroy", "cuMemPoolTrimTo", "cuMemAddressFree", "cuArrayDestroy",
    "cuMipmappedArrayDestroy" => Observed(Seen::Handle(Kind::Free));
};
