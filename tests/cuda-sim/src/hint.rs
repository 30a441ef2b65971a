//! Prefetches, advice and attachments. They are checked, and the first two are counted. None moves
//! anything: this GPU cannot migrate pages.

use gpu_sim::Kind;

use crate::context::Context;
use crate::device::{self, Location};
use crate::error::{Status, require};
use crate::handles::Handle;
use crate::stream::Stream;

const CPU: i32 = -1;

fn check_managed(context: &Context, address: u64, size: u64) -> Status {
    let region = context.machine.space.classify(address, size)?;
    require(size > 0 && region.is_some_and(|region| region.kind == Kind::Managed))
}

fn check_processor(device: i32) -> Status {
    if device == CPU { Ok(()) } else { device::index(device).map(drop) }
}

fn note_advice(address: u64, size: u64, advice: u32) -> Status {
    let context = Context::current()?;
    check_managed(&context, address, size)?;
    require((1..=6).contains(&advice))?;
    context.machine.counters.advice.add(1);
    Ok(())
}

fn note_prefetch(context: &Context, address: u64, size: u64) -> Status {
    check_managed(context, address, size)?;
    context.machine.counters.prefetches.add(1);
    Ok(())
}

pub extern "C" fn prefetch<const PT: bool>(
    address: u64,
    size: u64,
    device: i32,
    stream: Handle,
) -> Status {
    check_processor(device)?;
    note_prefetch(&Stream::get::<PT>(stream)?.context, address, size)
}

pub extern "C" fn prefetch_v2<const PT: bool>(
    address: u64,
    size: u64,
    location: Location,
    flags: u32,
    stream: Handle,
) -> Status {
    require(flags == 0)?;
    location.check()?;
    note_prefetch(&Stream::get::<PT>(stream)?.context, address, size)
}

pub extern "C" fn advise(address: u64, size: u64, advice: u32, device: i32) -> Status {
    check_processor(device)?;
    note_advice(address, size, advice)
}

pub extern "C" fn advise_v2(address: u64, size: u64, advice: u32, location: Location) -> Status {
    location.check()?;
    note_advice(address, size, advice)
}

/// A size of 0 means the whole allocation.
pub extern "C" fn attach<const PT: bool>(
    stream: Handle,
    address: u64,
    size: u64,
    flags: u32,
) -> Status {
    check_managed(&Stream::get::<PT>(stream)?.context, address, size.max(1))?;
    require(matches!(flags, 1 | 2 | 4))
}
