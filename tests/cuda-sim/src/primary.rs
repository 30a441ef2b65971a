//! Each device's primary context, which lives while it is retained.

use std::collections::BTreeMap;
use std::sync::Mutex;

use gpu_sim::lock;

use crate::abi::Out;
use crate::context::Slot;
use crate::device;
use crate::error::{Error, Result, Status};
use crate::handles::Handle;

/// A primary context keeps its handle for the life of the process.
struct Primary {
    handle: Handle,
    references: u32,
}

static PRIMARIES: Mutex<BTreeMap<usize, Primary>> = Mutex::new(BTreeMap::new());

fn with_primary<T>(device: i32, action: impl FnOnce(&mut Primary) -> Result<T>) -> Result<T> {
    let device = device::index(device)?;
    let new = || Primary { handle: Slot::create(device, true), references: 0 };
    action(lock(&PRIMARIES).entry(device).or_insert_with(new))
}

pub extern "C" fn retain(out: Out<Handle>, device: i32) -> Status {
    out.check()?;
    out.set(with_primary(device, |primary| {
        Slot::activate(primary.handle)?;
        primary.references += 1;
        Ok(primary.handle)
    })?)
}

pub extern "C" fn release(device: i32) -> Status {
    let unused = with_primary(device, |primary| {
        primary.references = primary.references.checked_sub(1).ok_or(Error::INVALID_CONTEXT)?;
        Ok((primary.references == 0).then_some(primary.handle))
    })?;
    unused.map_or(Ok(()), Slot::deactivate)
}

/// Keeps the references, but the context is unusable until it is retained again.
pub extern "C" fn reset(device: i32) -> Status {
    Slot::deactivate(with_primary(device, |primary| Ok(primary.handle))?)
}

pub extern "C" fn state(device: i32, flags: Out<u32>, active: Out<i32>) -> Status {
    let handle = with_primary(device, |primary| Ok(primary.handle))?;
    flags.set(0)?;
    active.set(Slot::context(handle).is_ok().into())
}
