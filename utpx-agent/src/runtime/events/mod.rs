//! Every allocation that the program has, of any kind, and the events that announce them.

mod registry;

use std::ffi::c_int;

use utpx_common::api::{Memory, Op, Vendor};
use utpx_mirror::addr::{HostAddr, Span};

use self::registry::{Entry, Owner};
pub use self::registry::{Event, find, subscribe, unsubscribe};
use crate::hook::Call;
use crate::runtime::driver::{Context, Driver};
use crate::runtime::ffi::Code;

#[derive(Clone, Copy)]
pub struct Allocation {
    pub id: u64,
    pub span: Span,
    pub memory: Memory,
    pub vendor: Vendor,
    pub device: Option<c_int>,
}

/// Makes a hooked call by `route`. What it frees is announced before, and what it makes after.
pub fn around(
    driver: &Driver,
    call: &mut Call,
    route: impl FnOnce(&mut Call) -> Result<(), Code>,
) -> Result<(), Code> {
    let op = call.symbol().op;
    let freed = registry::remove(&doomed(driver, call));
    let result = route(call);
    let has_ended = |teardown| driver.dialect.has_ended(teardown, call.word(0));
    let survived = |op: &Op| matches!(*op, Op::Teardown(teardown) if !has_ended(teardown));
    if !freed.is_empty() && (result.is_err() || survived(op)) {
        freed.into_iter().for_each(registry::add);
    }
    if let Some((memory, span)) = result.ok().and_then(|()| made(call)) {
        let (vendor, device) = (call.symbol().vendor, driver.current_device().ok());
        let allocation = Allocation { id: registry::new_id(), span, memory, vendor, device };
        let context = (!outlives_context(call)).then(|| owner(driver, driver.current_context()));
        registry::add(Entry { allocation, context });
    }
    result
}

/// The allocations that a call is about to free.
fn doomed(driver: &Driver, call: &Call) -> Vec<Allocation> {
    let address = |arg| HostAddr(call.word(arg));
    match *call.symbol().op {
        // HIP frees an allocation by any pointer into it.
        Op::Free { pointer, .. } | Op::Unmap { pointer, size: None } => {
            find(address(pointer)).into_iter().collect()
        }
        Op::Unmap { pointer, size: Some(size) } => {
            registry::starting_in(Span::at(address(pointer), call.word(size)))
        }
        Op::Teardown(teardown) => {
            let context = driver.dialect.ending(teardown, call.word(0));
            context.map_or_else(Vec::new, |context| registry::of_context(owner(driver, context)))
        }
        _ => Vec::new(),
    }
}

fn owner(driver: &Driver, context: Context) -> Owner {
    Owner { driver: std::ptr::from_ref(driver).addr(), context }
}

/// The memory that a call has made, now that it has succeeded.
fn made(call: &Call) -> Option<(Memory, Span)> {
    let stored = |arg, index| Some(call.pointer(arg)?.element(index).read::<u64>());
    let (memory, start, len) = match *call.symbol().op {
        Op::Alloc { memory, out, size } => (memory, stored(out, 0)?, call.word(size)),
        Op::AllocPitched { out, pitch_out, height } => {
            let len = stored(pitch_out, 0)?.saturating_mul(call.word(height));
            (Memory::Device, stored(out, 0)?, len)
        }
        Op::AllocVolume { out, height, depth } => {
            let rows = call.word(height).saturating_mul(call.word(depth));
            (Memory::Device, stored(out, 0)?, stored(out, 1)?.saturating_mul(rows))
        }
        Op::Map { memory, pointer, size } => (memory, call.word(pointer), call.word(size)),
        _ => return None,
    };
    (start != 0 && len != 0).then(|| (memory, Span::at(HostAddr(start), len)))
}

/// Mappings and stream-ordered allocations belong to the device.
fn outlives_context(call: &Call) -> bool {
    let symbol = call.symbol();
    matches!(symbol.op, Op::Map { memory: Memory::Device, .. }) || symbol.name.contains("Async")
}
