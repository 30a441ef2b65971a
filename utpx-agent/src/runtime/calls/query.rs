//! Queries about the agent's allocations. The library would report them as device or host memory,
//! so they are answered here as for managed memory.

use utpx_common::api::{Arg, Query};
use utpx_mirror::addr::{HostAddr, Span};

use crate::hook::{Call, Output, nested};
use crate::runtime::ffi::{Code, INVALID_VALUE};
use crate::runtime::{Runtime, forward, result};

/// `CU_DEVICE_INVALID` and `hipInvalidDeviceId`.
const NO_DEVICE: u32 = -2i32 as u32;

pub fn answer(runtime: &Runtime, call: &Call, pointer: Arg, query: Query) -> Result<(), Code> {
    let (driver, address) = (&runtime.driver, call.word(pointer));
    let Some(found) = runtime.find_emulated(address) else { return forward(call) };
    let output = |arg| call.output(arg).ok_or(INVALID_VALUE);
    // The number of the attribute at `index` in an array, and where its value goes.
    let element = |attributes, index: usize| {
        let attribute = call.input(attributes).map(|array| array.read::<u32>(4 * index));
        attribute.zip(nested::attribute_output(call, index)).ok_or(INVALID_VALUE)
    };
    let pointer_attribute = |(attribute, out)| {
        result(driver.backend().pointer_attribute(driver, &found, address, attribute, out))
    };
    let check_range = |len| {
        let span = Span::at(HostAddr(address), call.word(len));
        let fits = found.span.covers(span) || !driver.constants().checks_queried_ranges;
        (fits && !span.is_empty()).then_some(()).ok_or(INVALID_VALUE)
    };
    match query {
        Query::Attribute { out, attribute } => {
            pointer_attribute((call.word(attribute) as u32, output(out)?))
        }
        Query::Attributes { count, attributes, .. } => (0..call.word(count) as u32 as usize)
            .try_for_each(|index| pointer_attribute(element(attributes, index)?)),
        Query::Summary { out, .. } => {
            result(driver.backend().pointer_summary(&found, address, output(out)?))
        }
        Query::Size { out } => output(out).map(|out| out.write(found.span.len())),
        Query::DevicePointer { out } => output(out).map(|out| out.write(address)),
        Query::HostFlags { out } => output(out).map(|out| out.write(0u32)),
        // The one settable attribute makes copies synchronous, as they appear to be on a mirror.
        Query::SetAttribute => Ok(()),
        Query::AddressRange { start_out, size_out } => {
            call.output(start_out).inspect(|out| out.write(found.span.start.0));
            call.output(size_out).inspect(|out| out.write(found.span.len()));
            Ok(())
        }
        Query::RangeAttribute { out, attribute, len, .. } => {
            check_range(len)?;
            range_attribute((call.word(attribute) as u32, output(out)?))
        }
        Query::RangeAttributes { count, .. } if call.word(count) == 0 => Err(INVALID_VALUE),
        Query::RangeAttributes { attributes, count, len, .. } => {
            check_range(len)?;
            (0..call.word(count) as usize)
                .try_for_each(|index| range_attribute(element(attributes, index)?))
        }
    }
}

/// Stores a `CUmem_range_attribute` or a `hipMemRangeAttribute`, as if there had been no advice and
/// no prefetch.
fn range_attribute((attribute, out): (u32, Output)) -> Result<(), Code> {
    const ACCESSED_BY: u32 = 3;
    let value = match attribute {
        // Is read-mostly; the type of the preferred and of the last prefetch's location; on HIP,
        // the coherency, which is fine-grained.
        1 | 5 | 7 | 100 => 0,
        // Devices and location ids.
        2 | ACCESSED_BY | 4 | 6 | 8 => NO_DEVICE,
        _ => return Err(INVALID_VALUE),
    };
    let size = out.len();
    if !(size == 4 || (attribute == ACCESSED_BY && size > 0 && size.is_multiple_of(4))) {
        return Err(INVALID_VALUE);
    }
    (0..size).step_by(4).for_each(|offset| out.write_at(offset, value));
    Ok(())
}
