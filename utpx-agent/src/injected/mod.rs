//! The agent's side of an injection.
//!
//! The injector loads a copy of the agent's file in which it has filled in a request, so from its
//! first instruction the agent knows how it was loaded, and its settings.

mod environment;
mod request;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Once;

use utpx_common::injection::Arrival;

pub use self::request::REQUEST;

pub fn arrival() -> Arrival {
    Arrival::from_code(REQUEST.arrival).unwrap_or(Arrival::Preloaded)
}

pub fn is_injected() -> bool {
    arrival() != Arrival::Preloaded
}

/// Whether the agent was injected into a program that was already running.
pub fn is_late() -> bool {
    arrival() == Arrival::Late
}

/// The value that the injector gave the setting with this variable.
pub fn setting(variable: &str) -> Option<OsString> {
    let mut entries = REQUEST.settings.split(|byte| *byte == 0);
    let value = entries.find_map(|it| it.strip_prefix(variable.as_bytes())?.strip_prefix(b"="))?;
    Some(OsStr::from_bytes(value).to_owned())
}

/// Removes what an injection at start-up gave the loader, before the program can see it.
pub fn clean_up() {
    static DONE: Once = Once::new();
    if arrival() == Arrival::AtStart {
        DONE.call_once(|| {
            environment::remove_additions();
            request::close_descriptor();
        });
    }
}
