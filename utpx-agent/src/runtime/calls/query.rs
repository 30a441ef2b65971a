//! Queries about the agent's allocations. The library would report them as device or host memory,
//! so they are answered here as for managed memory.

use std::iter;

use utpx_common::api::{Arg, Query};
use utpx_mirror::addr::{HostAddr, Span};

use crate::hook::{Call, Output, nested};
use crate::runtime::ffi::{Code, INVALID_VALUE};
use crate::runtime::hints::{Location, PageHints};
use crate::runtime::{Runtime, forward, result};

/// `CU_DEVICE_INVALID` and `hipInvalidDeviceId`.
const NO_DEVICE: i32 = -2;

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
    let hints_of = |len| {
        let span = Span::at(HostAddr(address), call.word(len));
        let fits = found.span.covers(span) || !driver.constants().checks_queried_ranges;
        let hints = || runtime.hints.of(found.pages_of(address, span.len()));
        (fits && !span.is_empty()).then(hints).ok_or(INVALID_VALUE)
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
            range_attribute(&hints_of(len)?, (call.word(attribute) as u32, output(out)?))
        }
        Query::RangeAttributes { count, .. } if call.word(count) == 0 => Err(INVALID_VALUE),
        Query::RangeAttributes { attributes, count, len, .. } => {
            let hints = hints_of(len)?;
            (0..call.word(count) as usize)
                .try_for_each(|index| range_attribute(&hints, element(attributes, index)?))
        }
    }
}

/// Stores a `CUmem_range_attribute` or a `hipMemRangeAttribute`: what all `parts` have in common.
fn range_attribute(parts: &[PageHints], (attribute, out): (u32, Output)) -> Result<(), Code> {
    const ACCESSED_BY: u32 = 3;
    let all = |has: &dyn Fn(&PageHints) -> bool| parts.iter().all(has);
    let common = |of: fn(&PageHints) -> Option<Location>| {
        of(&parts[0]).filter(|first| all(&|it| of(it) == Some(*first)))
    };
    let (preferred, prefetched) = (common(|it| it.preferred), common(|it| it.last_prefetch));
    let values = match attribute {
        1 => vec![all(&|it| it.is_read_mostly).into()],
        2 => vec![processor(preferred)],
        ACCESSED_BY => {
            let everywhere = |by: &&Location| all(&|it| it.accessed_by.contains(by));
            let common = parts[0].accessed_by.iter().filter(everywhere);
            let mut processors: Vec<_> = common.map(|by| processor(Some(*by))).collect();
            // The host comes last.
            processors.sort_by_key(|id| id.cast_unsigned());
            processors
        }
        4 => vec![processor(prefetched)],
        5 | 6 => vec![type_and_id(preferred)[attribute as usize - 5]],
        7 | 8 => vec![type_and_id(prefetched)[attribute as usize - 7]],
        // HIP's coherency: fine-grained, coarse-grained, or mixed.
        100 if all(&|it| !it.is_coarse_grained) => vec![0],
        100 => vec![if all(&|it| it.is_coarse_grained) { 1 } else { 2 }],
        _ => return Err(INVALID_VALUE),
    };
    let size = out.len();
    if !(size == 4 || (attribute == ACCESSED_BY && size > 0 && size.is_multiple_of(4))) {
        return Err(INVALID_VALUE);
    }
    let padded = values.into_iter().chain(iter::repeat(NO_DEVICE));
    (0..size).step_by(4).zip(padded).for_each(|(offset, value)| out.write_at(offset, value));
    Ok(())
}

/// A device's ordinal, or -1 for the host.
fn processor(location: Option<Location>) -> i32 {
    match location {
        Some(Location::Device(device)) => device,
        Some(Location::Host | Location::Node(_) | Location::NearestNode) => -1,
        Some(Location::Invalid) | None => NO_DEVICE,
    }
}

/// The two fields of a `CUmemLocation`.
fn type_and_id(location: Option<Location>) -> [i32; 2] {
    match location {
        Some(Location::Device(device)) => [1, device],
        Some(Location::Host | Location::NearestNode) => [2, -1],
        Some(Location::Node(node)) => [3, node],
        Some(Location::Invalid) | None => [0, NO_DEVICE],
    }
}
