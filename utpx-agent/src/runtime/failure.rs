//! What the mirror's errors mean for the program: a call that fails, or a stop with the reason.

use utpx_mirror::{DeviceError, Failure};

use super::ffi::{Code, INVALID_VALUE, SUCCESS};
use crate::boundary::ABANDONED;
use crate::log::{self, log, log_once};

/// What the program's call returns when the mirror has failed.
#[cold]
pub fn code_for(error: utpx_mirror::Error) -> Code {
    match error {
        utpx_mirror::Error::Device(error) => {
            // The other kinds are the program's own, and it would get them without the agent.
            if matches!(
                error.failure,
                Failure::OutOfMemory | Failure::WrongAddress | Failure::Other
            ) && error.code != ABANDONED
            {
                log_once!(Warn, "a call fails because the mirror's {error}; try UTPX_MODE=HOST");
            }
            debug_assert_ne!(error.code, SUCCESS);
            error.code
        }
        utpx_mirror::Error::NotAllocated(_) => {
            log!(Info, "a call fails because {error}");
            INVALID_VALUE
        }
        utpx_mirror::Error::Pages(_) => stop(&error),
    }
}

/// Takes the result of tracking the program's work. Work that cannot be waited for would let the host
/// read stale data, unless that work will never run.
pub fn stop_if_untracked(tracked: Result<(), DeviceError>) {
    if let Err(error @ DeviceError { failure: Failure::OutOfMemory | Failure::Other, .. }) = tracked
    {
        stop(&error.into());
    }
}

#[cold]
pub fn stop(error: &utpx_mirror::Error) -> ! {
    let hint = match error {
        utpx_mirror::Error::Pages(error) if error.cause.raw_os_error() == Some(libc::EBADF) => {
            " (the program has closed a descriptor of the agent's)"
        }
        utpx_mirror::Error::Pages(error) if error.cause.raw_os_error() == Some(libc::ENOMEM) => {
            " (the process may be out of memory, or of mappings: see `vm.max_map_count`)"
        }
        _ => "",
    };
    log::stop(format_args!(
        "cannot keep managed memory coherent: {error}{hint}; run with UTPX_MODE=HOST, or without \
         the agent"
    ))
}
