//! `GPU_SIM_FAIL_CALL=N` fails the Nth call that comes from the agent, before it has any effect.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::Error;

/// The calls that are left, the failing one included.
pub static COUNTDOWN: AtomicU64 = AtomicU64::new(0);

const OUT_OF_MEMORY: u32 = Error::OUT_OF_MEMORY.code();
const UNKNOWN: u32 = 999;

/// The code with which this call fails, or 0.
///
/// # Safety
///
/// `symbol` is a C string.
pub unsafe extern "C" fn error_for(caller: *const c_void, symbol: *const c_char) -> u32 {
    let count = |left: u64| left.checked_sub(1);
    if COUNTDOWN.load(Relaxed) == 0
        || !is_in_agent(caller)
        || COUNTDOWN.fetch_update(Relaxed, Relaxed, count) != Ok(1)
    {
        return 0;
    }
    // SAFETY: the caller's promise.
    let symbol = unsafe { CStr::from_ptr(symbol) }.to_string_lossy();
    eprintln!("injected: {symbol}");
    let takes_memory = ["Alloc", "Create", "Register", "Reserve"];
    if takes_memory.iter().any(|word| symbol.contains(word)) { OUT_OF_MEMORY } else { UNKNOWN }
}

fn is_in_agent(address: *const c_void) -> bool {
    let mut info = MaybeUninit::uninit();
    // SAFETY: when `dladdr` succeeds it has filled `info`, in which the name is a C string.
    unsafe {
        libc::dladdr(address, info.as_mut_ptr()) != 0
            && CStr::from_ptr(info.assume_init().dli_fname).to_bytes().ends_with(b"libutpx.so")
    }
}
