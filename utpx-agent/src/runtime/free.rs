//! Freeing, where the pointer may be to a managed allocation.

use utpx_common::api::Arg;
use utpx_mirror::addr::DeviceAddr;

use super::ffi::{Code, INVALID_VALUE};
use super::unmirrored::Home;
use super::{Runtime, forward, query};
use crate::hook::Call;

/// `host` marks a function that frees pinned memory only.
pub fn run(runtime: &Runtime, call: &Call, pointer: Arg, host: bool) -> Result<(), Code> {
    let (driver, word) = (&runtime.driver, call.word(pointer));
    let session = runtime.session().filter(|session| session.in_arena(word).is_some());
    let Some(found) = query::locate(runtime, word) else {
        return if session.is_some() { Err(INVALID_VALUE) } else { forward(call) };
    };
    let start = found.span.start;
    if host || (start.0 != word && !driver.constants().frees_from_inside) {
        return if found.home == Home::Native { forward(call) } else { Err(INVALID_VALUE) };
    }
    if let Some(session) = session {
        return session.free(start);
    }
    runtime.unmirrored.remove(start).ok_or(INVALID_VALUE)?;
    let free = || match found.home {
        Home::Device => driver.dialect.release(DeviceAddr(start.0), found.span.len(), false),
        _ => driver.free_pinned(start),
    };
    match found.home {
        Home::Native => forward(call),
        _ => driver.within(found.context, free).map_err(|error| error.code),
    }
}
