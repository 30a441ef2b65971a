//! The end of a context, which frees its managed allocations.

use utpx_common::api::Teardown;
use utpx_mirror::{Device, UnmirroredMemory};

use super::failure::code_for;
use super::ffi::Code;
use super::{Runtime, forward};
use crate::hook::Call;
use crate::state;

pub fn run(runtime: &Runtime, call: &Call, teardown: Teardown) -> Result<(), Code> {
    // At exit the pages stay as they are: a late destructor then reads its data or stops loudly.
    let idle = runtime.session().is_none() && runtime.unmirrored.bounds().is_empty();
    if idle || state::is_exiting() {
        return forward(call);
    }
    let (dialect, word) = (&runtime.driver.dialect, call.word(0));
    let Some(context) = dialect.ending(teardown, word) else { return forward(call) };

    let mut result = Ok(());
    let mut end = || {
        runtime.layouts.clear();
        result = forward(call);
        let ended = result.is_ok() && dialect.has_ended(teardown, word);
        if ended {
            runtime.unmirrored.forget(context);
        }
        ended
    };
    match runtime.session().filter(|session| session.gpu.is_home(context)) {
        None => _ = end(),
        // Only the call itself tells whether the context ends, and the mirror can clean up after it.
        Some(session) if dialect.pages_outlive_context() => {
            let end_home = || end().then(|| session.gpu.forget_home()).is_some();
            session.mirror.free_all_if(end_home).map_err(code_for)?;
        }
        Some(session) => {
            // An error of the program's own work is what it resets the device to be rid of.
            let drain = || {
                let _ = session.gpu.wait_for_program();
                true
            };
            session.mirror.free_all_if(drain).map_err(code_for)?;
            session.gpu.leave_home();
            end();
        }
    }
    result
}
