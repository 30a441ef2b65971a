//! Prefetches and advice. They are checked, and move nothing: this GPU cannot migrate pages.

use gpu_sim::Kind;

use crate::context::Context;
use crate::device;
use crate::error::{Status, require};
use crate::handles::Handle;
use crate::stream::Stream;
use crate::vmm::Location;

const CPU: i32 = -1;

fn check_managed(context: &Context, address: u64, size: u64) -> Status {
    let region = context.machine.space.classify(address, size)?;
    require(size > 0 && region.is_some_and(|region| region.kind == Kind::Managed))
}

fn check_processor(device: i32) -> Status {
    if device == CPU { Ok(()) } else { device::index(device).map(drop) }
}

fn check_advice(address: u64, size: u64, advice: u32) -> Status {
    check_managed(&*Context::current()?, address, size)?;
    require((1..=6).contains(&advice))
}

pub extern "C" fn prefetch<const PT: bool>(
    address: u64,
    size: u64,
    device: i32,
    stream: Handle,
) -> Status {
    check_managed(&Stream::get::<PT>(stream)?.context, address, size)?;
    check_processor(device)
}

pub extern "C" fn prefetch_v2<const PT: bool>(
    address: u64,
    size: u64,
    location: Location,
    flags: u32,
    stream: Handle,
) -> Status {
    check_managed(&Stream::get::<PT>(stream)?.context, address, size)?;
    require(flags == 0)?;
    location.check()
}

pub extern "C" fn advise(address: u64, size: u64, advice: u32, device: i32) -> Status {
    check_advice(address, size, advice)?;
    check_processor(device)
}

pub extern "C" fn advise_v2(address: u64, size: u64, advice: u32, location: Location) -> Status {
    check_advice(address, size, advice)?;
    location.check()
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
