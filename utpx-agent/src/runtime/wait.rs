//! The program's waits, after which it tends to read the same few pages.

use utpx_common::api::Awaited;
use utpx_mirror::ReadbackId;

use super::failure::stop;
use super::session::Session;
use crate::hook::Call;
use crate::sys::without_signals;

/// Signals are put off, since a handler that touched managed memory while its thread had the gate
/// would wait for ever.
pub fn before(session: &Session, call: &Call) -> Option<ReadbackId> {
    let mirror = &session.mirror;
    if !mirror.expects_readback() || !can_read_back(session, call) {
        return None;
    }
    without_signals(|| mirror.before_wait(|| covers(session, call)))
}

pub fn after(session: &Session, readback: ReadbackId) {
    without_signals(|| session.mirror.after_wait(readback)).unwrap_or_else(|error| stop(&error));
}

/// Whether copies could ever be queued behind such a wait. This takes no lock.
fn can_read_back(session: &Session, call: &Call) -> bool {
    // The gate is closed while they are queued, so that must not block.
    call.symbol().awaited != Some(Awaited::Event)
        && !session.runtime.driver.constants().small_copies_may_block
}

/// Whether the call waits for all that has been admitted, and for what is now queued behind it.
fn covers(session: &Session, call: &Call) -> bool {
    let (runtime, gpu) = (session.runtime, session.gpu);
    let context = runtime.driver.current_context();
    let Some(stream) = gpu.only_stream().filter(|_| gpu.is_home(context)) else { return false };
    match call.symbol().awaited {
        Some(Awaited::Context(arg)) => {
            arg.is_none_or(|arg| [0, context.0].contains(&call.word(arg)))
        }
        Some(Awaited::Stream(arg)) => runtime.stream_of(call, Some(arg)) == stream,
        Some(Awaited::Event) | None => false,
    }
}
