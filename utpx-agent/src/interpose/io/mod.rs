//! libc's I/O on mirrored memory.
//!
//! Where a system call on a closed page would fail with `EFAULT`, the data goes through a bounce
//! buffer, and the user-space copy takes the faults. Opening the pages first is not enough: another
//! thread's launch can close them while the call blocks.
//!
//! A read from a file always uses a bounce buffer. `O_DIRECT`, FUSE and parallel file systems pin
//! the pages and fill them later, with no fault, and by then a launch may have uploaded them.
//!
//! Nothing here locks or calls `malloc`, so the calls stay async-signal-safe. No frame has a
//! destructor, so a cancellation or a `longjmp` may pass through any of them.

mod bounce;
mod buffers;
mod descriptor;
mod exports;
mod message;
mod raw;
mod stdio;
mod transfer;

use crate::runtime::access;

pub use self::raw::system_call;

/// Whether a system call could fail on what lies at `pointer`.
fn may_be_closed<T>(pointer: *const T) -> bool {
    access::may_be_closed(pointer as u64)
}

/// Which way the data goes, as the program sees it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    In,
    Out,
}

impl Direction {
    /// Whether a file's data needs a bounce buffer to go in this direction, to or from `pointer`.
    fn needs_copy<T>(self, pointer: *const T) -> bool {
        if self == Direction::In {
            access::is_mirrored(pointer as u64)
        } else {
            may_be_closed(pointer)
        }
    }
}
