//! libc's input and output on mirrored memory.
//!
//! Where a system call on a closed page fails with `EFAULT`, the data goes through private memory,
//! and the copy in user mode takes the faults. Opening the pages first would not do: another
//! thread's launch can close them while the call blocks.
//!
//! Nothing here locks or calls `malloc`, so the calls stay async-signal-safe. No frame has a
//! destructor, so a cancellation or a `longjmp` may pass through any of them.

#![allow(unsafe_code)]

mod buffers;
mod exports;
mod message;
mod scratch;
mod stdio;
mod transfer;

use crate::access;

/// Whether a system call could fail on what lies at `pointer`.
fn may_be_closed<T>(pointer: *const T) -> bool {
    access::is_mirrored(pointer as u64) && access::fails_system_calls()
}

/// Which way the data goes, as the program sees it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    In,
    Out,
}
