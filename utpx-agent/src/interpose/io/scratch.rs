//! Private, page-aligned memory for the length of one call.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::interpose::cleanup::finally;

/// The most that one system call moves, where a transfer can be split.
pub const PIECE: usize = 4 << 20;

/// A mapping of `PIECE` bytes that no call is using, or null.
static SPARE: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());

/// Lends `body` at least `len` bytes. `None`, with errno set, if there are none to be had.
///
/// Without `reusable` they are never written again: a zero-copy send reads them after it returns.
pub fn with<T>(len: usize, reusable: bool, body: impl FnOnce(*mut u8) -> T) -> Option<T> {
    let reusable = reusable && len <= PIECE;
    let spare = reusable.then(|| SPARE.swap(ptr::null_mut(), Ordering::Acquire));
    let whole = spare.and_then(|spare| if spare.is_null() { map(PIECE) } else { Some(spare) });
    // Under a limit on locked memory or on addresses there may be room only for what is needed.
    let (reusable, len) = if whole.is_some() { (true, PIECE) } else { (false, len.max(1)) };
    let start = whole.or_else(|| map(len))?;
    let give_back = || {
        let surplus = if reusable { SPARE.swap(start, Ordering::AcqRel) } else { start };
        if !surplus.is_null() {
            // SAFETY: `map` made it, with this length, and nothing else refers to it.
            unsafe { libc::munmap(surplus.cast(), len) };
        }
    };
    Some(finally(give_back, || body(start)))
}

/// Only the pages that are touched take memory.
fn map(len: usize) -> Option<*mut u8> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: with no address given, the call replaces no mapping.
    let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
    (start != libc::MAP_FAILED).then_some(start.cast())
}
