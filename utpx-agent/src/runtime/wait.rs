//! The program's waits, after which it tends to read the same few pages.

use super::ffi::Code;
use super::forward;
use super::session::{Session, stop};
use crate::hook::Call;
use crate::sys::without_signals;

/// A signal handler that touched managed memory while its thread had the gate would wait for ever.
pub fn run(session: &Session, call: &Call) -> Result<(), Code> {
    let mirror = &session.mirror;
    if !mirror.has_habits() {
        return forward(call);
    }
    let ticket = without_signals(|| mirror.before_wait(|| covers(session, call)));
    forward(call)?;
    if let Some(ticket) = ticket {
        without_signals(|| mirror.after_wait(ticket)).unwrap_or_else(|error| stop(&error));
    }
    Ok(())
}

/// Whether the call waits for all that has been admitted, and for what is now queued behind it.
fn covers(session: &Session, call: &Call) -> bool {
    let (runtime, gpu) = (session.runtime, session.gpu);
    let context = runtime.driver.current_context();
    let Some(stream) = gpu.only_stream().filter(|_| gpu.is_home(context)) else { return false };
    match call.symbol().name {
        "cuCtxSynchronize" => true,
        "cuCtxSynchronize_v2" => [0, context.0].contains(&call.word(0)),
        "cuStreamSynchronize" | "cuStreamSynchronize_ptsz" => {
            runtime.stream_of(call, Some(0)) == stream
        }
        // An event can lie before the end of its stream. HIP may make a small copy on the spot,
        // after a wait of its own, during which the gate would be closed.
        _ => false,
    }
}
