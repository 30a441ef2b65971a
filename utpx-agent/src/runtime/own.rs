//! The program's own device and pinned allocations, beside the mirror's.

use utpx_common::api::Arg;

use super::failure::code_for;
use super::ffi::{Code, OUT_OF_MEMORY};
use super::forward;
use super::session::Session;
use crate::hook::{Call, Staged};

/// Forwards an allocation, which takes `device_bytes` if it is on the device. Mirrors give up their
/// device pages rather than have it fail.
pub fn allocate(
    session: &Session,
    call: &mut Call,
    outs: &[Arg],
    device_bytes: Option<u64>,
) -> Result<(), Code> {
    let driver = &session.runtime.driver;
    loop {
        let result = forward_staged(call, outs);
        let (Err(OUT_OF_MEMORY), Some(wanted)) = (result, device_bytes) else { return result };
        // A request that would fail anyway, as an allocator's probing does, must cost nothing.
        let Ok((free, _)) = driver.memory() else { return result };
        let at_home = session.gpu.is_home(driver.current_context());
        if !(at_home && session.mirror.evict(wanted.saturating_sub(free)).map_err(code_for)?) {
            return result;
        }
    }
}

/// Forwards a call whose results go through `outs`. They may lie in a closed block, and the library
/// must not fault while it holds locks that serving the fault needs.
pub fn forward_staged(call: &mut Call, outs: &[Arg]) -> Result<(), Code> {
    let mut staged = Staged::from_words(vec![0; outs.len()]);
    let base = staged.address();
    let targets: Vec<_> = outs.iter().map(|out| (*out, call.pointer(*out))).collect();
    for ((out, _), index) in targets.iter().zip(0..).filter(|((_, to), _)| to.is_some()) {
        call.set_word(*out, base + index * 8);
    }
    let result = forward(call);
    for ((out, target), value) in targets.into_iter().zip(staged.words()) {
        let Some(target) = target else { continue };
        call.set_word(out, target.address().0);
        if result.is_ok() {
            target.write(*value);
        }
    }
    result
}
