//! Devices, and the primary context of each.

use std::collections::BTreeMap;
use std::sync::Mutex;

use gpu_sim::lock;

use crate::abi::Out;
use crate::context::Slot;
use crate::error::{Error, Result, Status, require};
use crate::handles::Handle;
use crate::process::machine;

/// Test programs tell the simulator from a real GPU by this.
const NAME: &str = "Simulated GPU";

/// A primary context keeps its handle for the life of the process.
struct Primary {
    handle: Handle,
    references: u32,
}

static PRIMARIES: Mutex<BTreeMap<usize, Primary>> = Mutex::new(BTreeMap::new());

/// The index of a `CUdevice`.
pub fn index(device: i32) -> Result<usize> {
    let count = machine()?.devices.len();
    usize::try_from(device).ok().filter(|index| *index < count).ok_or(Error::INVALID_DEVICE)
}

pub extern "C" fn count(out: Out<i32>) -> Status {
    out.set(machine()?.devices.len() as i32)
}

pub extern "C" fn get(out: Out<i32>, ordinal: i32) -> Status {
    index(ordinal)?;
    out.set(ordinal)
}

pub extern "C" fn name(out: Out<u8>, capacity: i32, device: i32) -> Status {
    index(device)?;
    out.check()?;
    require(capacity > 0)?;
    let bytes = NAME.bytes().take(capacity as usize - 1).chain([0]);
    bytes.enumerate().for_each(|(index, byte)| out.set_element(index, byte));
    Ok(())
}

pub extern "C" fn attribute(out: Out<i32>, attribute: i32, device: i32) -> Status {
    index(device)?;
    out.set(match attribute {
        // Threads in a block; multiprocessors; the major compute capability.
        1 => 1024,
        16 => 1,
        75 => 9,
        // Mapped host memory, unified addressing, managed memory and concurrent access to it, one
        // address for registered memory, cooperative launches, virtual memory, memory pools.
        19 | 41 | 83 | 89 | 91 | 95 | 102 | 115 => 1,
        // It is not integrated (18), and lacks every other feature.
        2..150 => 0,
        _ => return Err(Error::INVALID_VALUE),
    })
}

pub extern "C" fn total_memory(out: Out<u64>, device: i32) -> Status {
    index(device)?;
    out.set(machine()?.settings.memory)
}

fn with_primary<T>(device: i32, action: impl FnOnce(&mut Primary) -> Result<T>) -> Result<T> {
    let device = index(device)?;
    let new = || Primary { handle: Slot::create(device, true), references: 0 };
    action(lock(&PRIMARIES).entry(device).or_insert_with(new))
}

pub extern "C" fn retain_primary(out: Out<Handle>, device: i32) -> Status {
    out.check()?;
    out.set(with_primary(device, |primary| {
        Slot::activate(primary.handle)?;
        primary.references += 1;
        Ok(primary.handle)
    })?)
}

pub extern "C" fn release_primary(device: i32) -> Status {
    let unused = with_primary(device, |primary| {
        primary.references = primary.references.checked_sub(1).ok_or(Error::INVALID_CONTEXT)?;
        Ok((primary.references == 0).then_some(primary.handle))
    })?;
    unused.map_or(Ok(()), Slot::deactivate)
}

/// Keeps the references, but the context is unusable until it is retained again.
pub extern "C" fn reset_primary(device: i32) -> Status {
    Slot::deactivate(with_primary(device, |primary| Ok(primary.handle))?)
}

pub extern "C" fn primary_state(device: i32, flags: Out<u32>, active: Out<i32>) -> Status {
    let handle = with_primary(device, |primary| Ok(primary.handle))?;
    flags.set(0)?;
    active.set(Slot::context(handle).is_ok().into())
}
