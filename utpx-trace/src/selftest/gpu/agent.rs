//! The part of `utpx.h` that the self-test uses.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use anyhow::{Result, ensure};
use libloading::os::unix::Library;

use super::Buffer;
use crate::selftest::protocol::Counters;

const ACCESS_READ_WRITE: u32 = 3;

/// The agent that is preloaded in this process.
pub struct Agent {
    prevents_managed: extern "C" fn() -> c_int,
    counter: unsafe extern "C" fn(*const c_char, &mut u64) -> c_int,
    hold: unsafe extern "C" fn(u64, usize, u32, &mut *mut c_void) -> c_int,
    release: unsafe extern "C" fn(*mut c_void),
}

impl Agent {
    pub fn find() -> Option<Self> {
        let process = Library::this();
        // SAFETY: the types are those of `utpx.h`, and a preloaded library is never unloaded.
        unsafe {
            Some(Self {
                prevents_managed: *process.get("utpx_prevents_managed").ok()?,
                counter: *process.get("utpx_counter").ok()?,
                hold: *process.get("utpx_hold").ok()?,
                release: *process.get("utpx_release").ok()?,
            })
        }
    }

    pub fn prevents_managed(&self) -> bool {
        (self.prevents_managed)() == 1
    }

    pub fn counters(&self) -> Counters {
        Counters::from_fn(|name: &CStr| {
            let mut count = 0;
            // SAFETY: the name is a terminated string.
            unsafe { (self.counter)(name.as_ptr(), &mut count) };
            count
        })
    }

    /// Holds the buffer on the host during `action`.
    pub fn holding(&self, buffer: &Buffer, action: impl FnOnce() -> Result<()>) -> Result<()> {
        let (span, mut held) = (buffer.all(), ptr::null_mut());
        // SAFETY: the range is the buffer's.
        let code = unsafe { (self.hold)(span.address, span.len, ACCESS_READ_WRITE, &mut held) };
        ensure!(code == 0, "utpx_hold failed with {code}");
        let result = action();
        // SAFETY: it is the hold from above.
        unsafe { (self.release)(held) };
        result
    }
}
