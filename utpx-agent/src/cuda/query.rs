//! Questions and hints about the agent's allocations. The driver would call them device or host
//! memory; the answers here are those for managed memory.

use utpx_common::api::{Arg, Query};

use super::driver::{Code, INVALID_VALUE};
use super::pinned::Managed;
use super::{Cuda, forward};
use crate::addr::{HostAddr, Span};
use crate::hook::{Call, Pointer};

/// `CU_DEVICE_INVALID`.
const NO_DEVICE: u32 = -2i32 as u32;

enum Value {
    Int(u32),
    Word(u64),
}

fn find(cuda: &Cuda, word: u64) -> Option<Managed> {
    let mirrored = cuda.session().and_then(|session| {
        let found = session.mirror.find(HostAddr(word))?;
        let (context, device, _) = session.gpu.describe()?;
        Some(Managed { span: found.span, id: found.id, context, device })
    });
    mirrored.or_else(|| cuda.pinned.find(HostAddr(word)))
}

/// Accepted and ignored: the mirror moves data when it is needed.
pub fn hint(cuda: &Cuda, call: &Call, pointer: Arg, size: Arg) -> Result<(), Code> {
    let span = Span::at(HostAddr(call.word(pointer)), call.word(size));
    match find(cuda, span.start.0) {
        Some(found) => found.span.covers(span).then_some(()).ok_or(INVALID_VALUE),
        None => forward(call),
    }
}

pub fn hint_batch(cuda: &Cuda, call: &Call, pointers: Arg, count: Arg) -> Result<(), Code> {
    let ours = |array: Pointer| {
        (0..call.word(count) as usize)
            .any(|index| find(cuda, array.element(index).read()).is_some())
    };
    if call.pointer(pointers).is_some_and(ours) { Ok(()) } else { forward(call) }
}

/// Managed memory cannot be registered as host memory.
pub fn refuse_if_managed(cuda: &Cuda, call: &Call, pointer: Arg) -> Result<(), Code> {
    if find(cuda, call.word(pointer)).is_some() { Err(INVALID_VALUE) } else { forward(call) }
}

pub fn answer(cuda: &Cuda, call: &Call, query: Query) -> Result<(), Code> {
    let subject = call.word(match query {
        Query::Attribute | Query::SetAttribute | Query::AddressRange => 2,
        Query::Attributes | Query::RangeAttribute => 3,
        Query::RangeAttributes => 4,
    });
    let Some(found) = find(cuda, subject) else { return forward(call) };
    let pointer = |arg| call.pointer(arg).ok_or(INVALID_VALUE);
    let attribute = |out: Option<Pointer>, attribute| {
        let out = out.ok_or(INVALID_VALUE)?;
        match pointer_attribute(&found, subject, attribute).ok_or(INVALID_VALUE)? {
            Value::Int(value) => out.write(value),
            Value::Word(value) => out.write(value),
        }
        Ok(())
    };
    match query {
        // (data, attribute, pointer)
        Query::Attribute => attribute(call.pointer(0), call.word(1) as u32),
        // (count, attributes, data, pointer)
        Query::Attributes => (0..call.word(0) as u32 as usize).try_for_each(|index| {
            attribute(pointer(2)?.element(index).follow(), pointer(1)?.offset(4 * index).read())
        }),
        // The one settable attribute makes copies synchronous, as they appear to be on a mirror.
        Query::SetAttribute => Ok(()),
        // (base, size, pointer)
        Query::AddressRange => {
            for (arg, value) in [(0, found.span.start.0), (1, found.span.len())] {
                call.pointer(arg).inspect(|out| out.write(value));
            }
            Ok(())
        }
        // (data, size, attribute, pointer, length)
        Query::RangeAttribute => {
            range_attribute(call.pointer(0), call.word(1), call.word(2) as u32)
        }
        // (data, sizes, attributes, count, pointer, length)
        Query::RangeAttributes => (0..call.word(3) as usize).try_for_each(|index| {
            let (out, size) =
                (pointer(0)?.element(index).follow(), pointer(1)?.element(index).read());
            range_attribute(out, size, pointer(2)?.offset(4 * index).read())
        }),
    }
}

/// By `CUpointer_attribute`.
fn pointer_attribute(found: &Managed, pointer: u64, attribute: u32) -> Option<Value> {
    const MEMORY_TYPE_DEVICE: u32 = 2;
    const READ_WRITE: u32 = 3;
    Some(match attribute {
        1 => Value::Word(found.context.0),
        // Managed memory has this type too, and is told apart by attribute 8.
        2 => Value::Int(MEMORY_TYPE_DEVICE),
        // The device's and the host's pointer.
        3 | 4 => Value::Word(pointer),
        // Has synchronous copies, is managed, is mapped.
        6 | 8 | 13 => Value::Int(1),
        // The buffer's and the block's id, clear of the driver's own.
        7 | 20 => Value::Word(1 << 62 | found.id),
        9 => Value::Int(found.device.cast_unsigned()),
        // Can be used for IPC, for RDMA, for hardware decompression.
        10 | 15 | 21 => Value::Int(0),
        // The start and size of the range, and of the mapping.
        11 | 19 => Value::Word(found.span.start.0),
        12 | 18 => Value::Word(found.span.len()),
        // Shareable handle types; the pool.
        14 | 17 => Value::Word(0),
        16 => Value::Int(READ_WRITE),
        _ => return None,
    })
}

/// By `CUmem_range_attribute`: as if no advice or prefetch had been given.
fn range_attribute(out: Option<Pointer>, size: u64, attribute: u32) -> Result<(), Code> {
    const ACCESSED_BY: u32 = 3;
    let value = match attribute {
        // Is read-mostly; the type of the preferred and of the last prefetch's location.
        1 | 5 | 7 => 0,
        // Devices and location ids.
        2 | ACCESSED_BY | 4 | 6 | 8 => NO_DEVICE,
        _ => return Err(INVALID_VALUE),
    };
    let fits = size == 4 || (attribute == ACCESSED_BY && size > 0 && size.is_multiple_of(4));
    let out = out.filter(|_| fits).ok_or(INVALID_VALUE)?;
    (0..size as usize).step_by(4).for_each(|offset| out.offset(offset).write(value));
    Ok(())
}
