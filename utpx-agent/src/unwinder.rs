//! The agent's own copy of libgcc's unwinder.
//!
//! If the agent needed `libgcc_s.so.1`, the system's would be loaded ahead of a newer one that the
//! program brings, and the program would fail to start.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

type Visit = extern "C" fn(*mut c_void, *mut c_void) -> c_int;

const STOP: c_int = 4;

#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle,+whole-archive")]
unsafe extern "C" {
    fn _Unwind_Backtrace(visit: Visit, data: *mut c_void) -> c_int;
}

/// The program's unwinder may pass through the agent's frames, whose personality routine then calls
/// this copy. That aborts unless an earlier unwind has initialised its table of register sizes.
pub fn prepare() {
    extern "C" fn stop(_: *mut c_void, _: *mut c_void) -> c_int {
        STOP
    }
    // SAFETY: it only reads the stack, and ends at the first frame.
    unsafe { _Unwind_Backtrace(stop, std::ptr::null_mut()) };
}
