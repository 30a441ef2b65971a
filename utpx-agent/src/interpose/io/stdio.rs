//! `fread` and `fwrite`, which hand a large buffer straight to the kernel.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;

use libc::FILE;

use super::Direction;
use super::bounce::{self, PIECE};
use crate::interpose::cleanup::finally;
use crate::log;

/// Moves `count` items of `size` bytes. `call` is the real function, for items of one byte.
///
/// # Safety
///
/// `items` must be valid for that many bytes in this direction, and their count must not overflow.
pub unsafe fn transfer(
    direction: Direction,
    items: *const c_void,
    (size, count): (usize, usize),
    call: impl Fn(*mut c_void, usize) -> usize,
) -> usize {
    let total = size * count;
    let moved = bounce::with(PIECE.min(total), true, |bounce| {
        let mut done = 0;
        while done < total {
            let len = PIECE.min(total - done);
            let own = items.cast::<u8>().cast_mut().wrapping_add(done);
            if direction == Direction::Out {
                // SAFETY: both have `len` bytes, and the bounce buffer is this call's.
                unsafe { ptr::copy_nonoverlapping(own, bounce.as_mut_ptr(), len) };
            }
            let moved = call(bounce.as_mut_ptr().cast(), len);
            if direction == Direction::In {
                // SAFETY: as above; no more than `len` were read.
                unsafe { ptr::copy_nonoverlapping(bounce.as_ptr(), own, moved) };
            }
            done += moved;
            if moved < len {
                break;
            }
        }
        done
    });
    // A short count with no error on the stream would pass for the end of the file.
    let moved = moved.unwrap_or_else(|| {
        log::stop(format_args!("no memory is left for I/O on managed memory; raise `ulimit -v`"))
    });
    moved.checked_div(size).unwrap_or(0)
}

/// Holds the stream's lock, so that other threads' I/O cannot come between the pieces.
///
/// # Safety
///
/// `stream` must be open.
pub unsafe fn locked<T>(stream: *mut FILE, body: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        fn flockfile(stream: *mut FILE);
        fn funlockfile(stream: *mut FILE);
    }
    // SAFETY: the caller's promise.
    unsafe { flockfile(stream) };
    // SAFETY: this thread has the lock.
    finally(|| unsafe { funlockfile(stream) }, body)
}
