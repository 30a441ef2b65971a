//! Frees, whose pointer may be to a managed allocation.

use utpx_common::api::Arg;
use utpx_mirror::addr::HostAddr;

use super::unmirrored;
use crate::hook::Call;
use crate::runtime::ffi::{Code, INVALID_VALUE};
use crate::runtime::{Runtime, forward, heap};

/// `host` marks a function that frees pinned memory only.
pub fn run(runtime: &Runtime, call: &Call, pointer: Arg, host: bool) -> Result<(), Code> {
    let address = call.word(pointer);
    let free = || free(runtime, call, address, host);
    match &runtime.preexisting {
        Some(preexisting) => preexisting.while_freeing(HostAddr(address), free),
        None => free(),
    }
}

fn free(runtime: &Runtime, call: &Call, address: u64, host: bool) -> Result<(), Code> {
    let engine = runtime.engine.get().filter(|engine| engine.in_arena(address).is_some());
    let Some(found) = runtime.find_managed(address).filter(|_| heap::find(address).is_none())
    else {
        return if engine.is_some() { Err(INVALID_VALUE) } else { forward(call) };
    };
    let is_interior = found.span.start.0 != address;
    if host || (is_interior && !runtime.driver.constants().frees_interior_pointers) {
        return if found.is_native() { forward(call) } else { Err(INVALID_VALUE) };
    }
    match engine {
        Some(engine) => engine.free(found.span.start),
        None => unmirrored::free(runtime, call, found),
    }
}
