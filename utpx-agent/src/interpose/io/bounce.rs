//! Page-aligned bounce buffers, each for the duration of one call.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::{AtomicPtr, Ordering};

use nix::sys::mman::{MapFlags, munmap};

use crate::interpose::cleanup::finally;
use crate::sys;

/// The most that one system call moves, where a transfer can be split.
pub const PIECE: usize = 4 << 20;

/// A mapping of `PIECE` bytes that no call is using, or null.
static SPARE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// Lends `body` at least `len` bytes. `None`, with errno set, if they cannot be mapped.
///
/// Unless `reusable`, they are never written again: a zero-copy send reads them after it returns.
pub fn with<T>(len: usize, reusable: bool, body: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
    let reusable = reusable && len <= PIECE;
    let spare = reusable.then(|| SPARE.swap(ptr::null_mut(), Ordering::Acquire));
    // Only the pages that are touched take memory.
    let map = |len| sys::map_anonymous(0, len, sys::READ_WRITE, MapFlags::MAP_NORESERVE).ok();
    let whole = spare.and_then(|spare| NonNull::new(spare).or_else(|| map(PIECE)));
    // Under `RLIMIT_MEMLOCK` or `RLIMIT_AS` there may be room only for `len` bytes.
    let (reusable, len) = if whole.is_some() { (true, PIECE) } else { (false, len.max(1)) };
    let start = whole.or_else(|| map(len))?.as_ptr();
    let give_back = || {
        let surplus = if reusable { SPARE.swap(start, Ordering::AcqRel) } else { start };
        // SAFETY: `map` made it, with this length, and nothing else refers to it.
        NonNull::new(surplus).map(|surplus| unsafe { munmap(surplus, len) });
    };
    // SAFETY: the mapping has this length, and is this call's until it is given back.
    Some(finally(give_back, || body(unsafe { slice::from_raw_parts_mut(start.cast(), len) })))
}
