//! Questions about the agent's allocations. The library would call them device or host
//! memory; the answers here are those for managed memory.

use utpx_common::api::{Arg, Query};
use utpx_mirror::addr::{HostAddr, Span};

use super::dialect::Question;
use super::ffi::{Code, INVALID_VALUE};
use super::unmirrored::{Home, Managed};
use super::{Runtime, forward, result};
use crate::hook::{Call, Pointer};

/// `CU_DEVICE_INVALID` and `hipInvalidDeviceId`.
const NO_DEVICE: u32 = -2i32 as u32;

/// Any managed allocation that the agent has seen.
pub fn locate(runtime: &Runtime, word: u64) -> Option<Managed> {
    let mirrored = runtime.session().and_then(|session| {
        let found = session.mirror.find(HostAddr(word))?;
        let (context, device, _) = session.gpu.describe()?;
        let home = if found.demoted { Home::Demoted } else { Home::Mirror };
        Some(Managed { span: found.span, id: found.id, context, device, home })
    });
    mirrored.or_else(|| runtime.unmirrored.find(HostAddr(word)))
}

/// One that the library does not know for managed memory.
pub fn find(runtime: &Runtime, word: u64) -> Option<Managed> {
    locate(runtime, word).filter(|found| found.home != Home::Native)
}

/// Managed memory cannot be registered as host memory.
pub fn refuse_if_managed(runtime: &Runtime, call: &Call, pointer: Arg) -> Result<(), Code> {
    if find(runtime, call.word(pointer)).is_some() { Err(INVALID_VALUE) } else { forward(call) }
}

pub fn answer(runtime: &Runtime, call: &Call, query: Query) -> Result<(), Code> {
    let subject = call.word(match query {
        Query::Size => 0,
        Query::Summary | Query::DevicePointer | Query::HostFlags => 1,
        Query::Attribute | Query::SetAttribute | Query::AddressRange => 2,
        Query::Attributes | Query::RangeAttribute => 3,
        Query::RangeAttributes => 4,
    });
    let Some(found) = find(runtime, subject) else { return forward(call) };
    let pointer = |arg| call.pointer(arg).ok_or(INVALID_VALUE);
    let driver = &runtime.driver;
    let describe = |out: Option<Pointer>, question| {
        result(driver.dialect.describe(
            driver,
            &found,
            subject,
            question,
            out.ok_or(INVALID_VALUE)?,
        ))
    };
    let attribute = |out, attribute| describe(out, Question::Attribute(attribute));
    let check_range = |len| {
        let span = Span::at(HostAddr(subject), call.word(len));
        let fits = found.span.covers(span) || !driver.constants().checks_queried_ranges;
        (fits && !span.is_empty()).then_some(()).ok_or(INVALID_VALUE)
    };
    match query {
        // (data, attribute, pointer)
        Query::Attribute => attribute(call.pointer(0), call.word(1) as u32),
        // (count, attributes, data, pointer)
        Query::Attributes => (0..call.word(0) as u32 as usize).try_for_each(|index| {
            attribute(pointer(2)?.element(index).follow(), pointer(1)?.offset(4 * index).read())
        }),
        // (attributes, pointer)
        Query::Summary => describe(call.pointer(0), Question::Summary),
        // (pointer, size)
        Query::Size => pointer(1).map(|out| out.write(found.span.len())),
        // (device pointer, pointer, flags)
        Query::DevicePointer => pointer(0).map(|out| out.write(subject)),
        // (flags, pointer)
        Query::HostFlags => pointer(0).map(|out| out.write(0u32)),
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
            check_range(4)?;
            range_attribute(call.pointer(0), call.word(1), call.word(2) as u32)
        }
        // (data, sizes, attributes, count, pointer, length)
        Query::RangeAttributes if call.word(3) == 0 => Err(INVALID_VALUE),
        Query::RangeAttributes => (0..call.word(3) as usize).try_for_each(|index| {
            check_range(5)?;
            let (out, size) =
                (pointer(0)?.element(index).follow(), pointer(1)?.element(index).read());
            range_attribute(out, size, pointer(2)?.offset(4 * index).read())
        }),
    }
}

/// By `CUmem_range_attribute` or `hipMemRangeAttribute`: as if no advice or prefetch had been given.
fn range_attribute(out: Option<Pointer>, size: u64, attribute: u32) -> Result<(), Code> {
    const ACCESSED_BY: u32 = 3;
    let value = match attribute {
        // Is read-mostly; the type of the preferred and of the last prefetch's location; on HIP,
        // the coherency, which is fine-grained.
        1 | 5 | 7 | 100 => 0,
        // Devices and location ids.
        2 | ACCESSED_BY | 4 | 6 | 8 => NO_DEVICE,
        _ => return Err(INVALID_VALUE),
    };
    let fits = size == 4 || (attribute == ACCESSED_BY && size > 0 && size.is_multiple_of(4));
    let out = out.filter(|_| fits).ok_or(INVALID_VALUE)?;
    (0..size as usize).step_by(4).for_each(|offset| out.offset(offset).write(value));
    Ok(())
}
