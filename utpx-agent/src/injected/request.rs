//! The request that the injector fills in, as it lies in the agent's file.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::LazyLock;

use utpx_common::injection::{Arrival, MAGIC, Request, SETTINGS_LEN};

/// Stops the compiler from treating the request as a constant.
#[repr(transparent)]
pub struct RequestCell(UnsafeCell<Request>);

// SAFETY: nothing writes to it once the file is loaded.
unsafe impl Sync for RequestCell {}

#[unsafe(export_name = "utpx_request")]
pub static FILLED: RequestCell = RequestCell(UnsafeCell::new(Request {
    magic: MAGIC,
    arrival: Arrival::Preloaded as u32,
    descriptor: -1,
    settings: [0; SETTINGS_LEN],
}));

// SAFETY: the value is initialised, and is not being written.
pub static REQUEST: LazyLock<Request> = LazyLock::new(|| unsafe { FILLED.0.get().read_volatile() });

/// Closes the descriptor that the agent was loaded from at start-up. Call it only once.
pub fn close_descriptor() {
    // SAFETY: the injector opened it for the loader, which has finished with it.
    unsafe { libc::close(REQUEST.descriptor) };
}
