//! Batches of copies, and single ones with attributes. Every array is read during the call.

use gpu_sim::Extent;

use crate::abi::{In, Out, Pointer};
use crate::copy::{End, copy};
use crate::error::{Error, Result, Status, require};
use crate::handles::Handle;
use crate::stream::Stream;

/// `CUmemcpyAttributes`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Attributes {
    order: u32,
    hints_and_flags: [u32; 5],
}

/// `CUmemcpy3DOperand`, as a pointer.
#[derive(Clone, Copy)]
#[repr(C)]
struct Operand {
    kind: u32,
    start: Pointer,
    row_len: u64,
    rows: u64,
    hint: u64,
}

/// `CUDA_MEMCPY3D_BATCH_OP`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Operation {
    src: Operand,
    dst: Operand,
    extent: [u64; 3],
    order: u32,
    flags: u32,
}

fn check_order(order: u32) -> Status {
    require((1..=3).contains(&order))
}

/// A batch is never in the legacy stream.
pub fn stream<const PT: bool>(handle: Handle) -> Result<Stream> {
    let stream = Stream::get::<PT>(handle)?;
    require(!stream.is_legacy()).map(|()| stream)
}

/// Checks the indices at which each of `groups` runs of a batch starts.
pub fn check_groups(firsts: In<usize>, groups: usize, count: usize) -> Status {
    require((1..=count).contains(&groups))?;
    let bounds = [firsts.elements(groups)?, vec![count]].concat();
    require(bounds[0] == 0 && bounds.is_sorted_by(|a, b| a < b))
}

/// Stores in `failed` the index at which `each` fails.
fn run(count: usize, failed: Out<usize>, each: impl Fn(usize) -> Status) -> Status {
    (0..count).try_for_each(|index| each(index).inspect_err(|_| failed.set_if_wanted(index)))
}

pub extern "C" fn linear<const PT: bool>(
    dsts: In<Pointer>,
    srcs: In<Pointer>,
    sizes: In<u64>,
    count: usize,
    attributes: In<Attributes>,
    firsts: In<usize>,
    groups: usize,
    failed: Out<usize>,
    handle: Handle,
) -> Status {
    failed.set_if_wanted(usize::MAX);
    stream::<PT>(handle)?;
    check_groups(firsts, groups, count)?;
    attributes.elements(groups)?.into_iter().try_for_each(|it| check_order(it.order))?;
    run(count, failed, |index| {
        let (dst, src) = (End::any(dsts.element(index)?), End::any(srcs.element(index)?));
        copy::<PT>(dst, src, Extent::linear(sizes.element(index)?), Some(handle))
    })
}

pub extern "C" fn linear_v2<const PT: bool>(
    dsts: In<Pointer>,
    srcs: In<Pointer>,
    sizes: In<u64>,
    count: usize,
    attributes: In<Attributes>,
    firsts: In<usize>,
    groups: usize,
    handle: Handle,
) -> Status {
    linear::<PT>(dsts, srcs, sizes, count, attributes, firsts, groups, Out::unwanted(), handle)
}

pub extern "C" fn single<const PT: bool>(
    dst: Pointer,
    src: Pointer,
    size: u64,
    attributes: In<Attributes>,
    handle: Handle,
) -> Status {
    check_order(attributes.get()?.order)?;
    copy::<PT>(End::any(dst), End::any(src), Extent::linear(size), Some(handle))
}

pub extern "C" fn volumes<const PT: bool>(
    count: usize,
    operations: In<Operation>,
    failed: Out<usize>,
    flags: u64,
    handle: Handle,
) -> Status {
    const POINTER: u32 = 1;
    failed.set_if_wanted(usize::MAX);
    stream::<PT>(handle)?;
    require(count > 0 && flags == 0)?;
    run(count, failed, |index| {
        let Operation { src, dst, extent: [width, height, depth], order, .. } =
            operations.element(index)?;
        check_order(order)?;
        let end = |end: Operand| {
            let pitch = if end.row_len == 0 { width } else { end.row_len };
            let slice_pitch = pitch.saturating_mul(if end.rows == 0 { height } else { end.rows });
            let found = End { start: end.start, pitch, slice_pitch, on_gpu: false };
            (end.kind == POINTER).then_some(found).ok_or(Error::NOT_SUPPORTED)
        };
        copy::<PT>(end(dst)?, end(src)?, Extent { width, height, depth }, Some(handle))
    })
}
