//! Freeing, where the pointer may be to a managed allocation that the agent made.

use utpx_common::api::Arg;

use super::ffi::{Code, INVALID_VALUE};
use super::unmirrored::Home;
use super::{Runtime, forward};
use crate::addr::{DeviceAddr, HostAddr};
use crate::hook::Call;

/// `host` marks a function that frees pinned memory only.
pub fn run(runtime: &Runtime, call: &Call, pointer: Arg, host: bool) -> Result<(), Code> {
    let addr = HostAddr(call.word(pointer));
    if let Some(session) = runtime.session().filter(|session| session.in_arena(addr.0).is_some()) {
        return if host { Err(INVALID_VALUE) } else { session.free(addr) };
    }
    let Some(found) = runtime.unmirrored.find(addr) else { return forward(call) };
    let valid = !host && found.span.start == addr && runtime.unmirrored.remove(addr).is_some();
    if found.home == Home::Native {
        // HIP frees an allocation by any pointer into it.
        return forward(call)
            .inspect(|()| _ = (!valid).then(|| runtime.unmirrored.remove(found.span.start)));
    }
    if !valid {
        return Err(INVALID_VALUE);
    }
    let driver = &runtime.driver;
    let freed = driver.within(found.context, || match found.home {
        Home::Device => driver.dialect.release(DeviceAddr(addr.0), found.span.len(), false),
        _ => driver.free_pinned(addr),
    });
    freed.map_err(|error| error.code)
}
