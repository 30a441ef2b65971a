//! Passes page faults to the mirror, and tells those of host functions from the rest.

use std::sync::{Mutex, MutexGuard};

use utpx_mirror::{Error, Failure, Fault, PagesError};

use super::MirrorEngine;
use crate::pages::FaultHandler;
use crate::runtime::failure::stop;
use crate::{log, state, sys};

/// The threads that are running a host function.
static IN_HOST_FUNCTION: Mutex<Vec<u32>> = Mutex::new(Vec::new());

fn threads() -> MutexGuard<'static, Vec<u32>> {
    IN_HOST_FUNCTION.lock().expect("a panic ends the process")
}

/// Whether the calling thread is running a host function. It is then part of the GPU's work, and
/// would deadlock if it waited for that work.
pub fn in_host_function() -> bool {
    threads().contains(&sys::thread_id())
}

/// Marks the calling thread as running a host function during `body`.
pub fn as_host_function<T>(body: impl FnOnce() -> T) -> T {
    let thread = sys::thread_id();
    threads().push(thread);
    let result = body();
    let mut threads = threads();
    let index = threads.iter().position(|other| *other == thread);
    threads.swap_remove(index.expect("it was pushed above"));
    result
}

impl FaultHandler for MirrorEngine {
    fn is_urgent(&self, fault: Fault) -> bool {
        threads().contains(&fault.thread)
    }

    fn work_ahead(&self) -> bool {
        let more = state::unless_exiting(|| self.mirror().read_ahead());
        more.is_some_and(|more| more.unwrap_or_else(|error| self.fail(error)))
    }

    fn fail(&self, error: PagesError) -> ! {
        stop(&error.into())
    }

    fn serve(&self, fault: Fault, urgent: bool) -> bool {
        let mirror = self.mirror();
        match if urgent { mirror.fault_in_host_function(fault) } else { mirror.fault(fault) } {
            Ok(ours) => ours,
            Err(Error::Device(error))
                if error.failure == Failure::ShutDown
                    || (error.failure == Failure::Other && state::is_exiting()) =>
            {
                log::stop(format_args!(
                    "the program uses managed memory after the driver has shut down, in an exit \
                     handler or a destructor, and its contents went with the driver: use it \
                     before `main` returns, or run with UTPX_MODE=HOST"
                ))
            }
            Err(error) => stop(&error),
        }
    }
}
