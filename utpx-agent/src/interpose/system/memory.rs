//! Checked reads through a call's pointers. The kernel returns `EFAULT` for a bad pointer, so the
//! agent must not crash on one.

#![allow(unsafe_code)]

use std::ptr;

use bytemuck::AnyBitPattern;
use utpx_mirror::addr::PAGE;

use crate::runtime::access;
use crate::sys;

const MAX_VECTOR: u64 = libc::UIO_MAXIOV as u64;

/// `None` for unreadable memory. Mirrored memory is read as the program would, by taking a fault.
pub fn read<T: AnyBitPattern>(address: u64) -> Option<T> {
    const { assert!(size_of::<T>() <= PAGE as usize) };
    let last = address.checked_add(size_of::<T>() as u64 - 1)?;
    let is_there = |at: u64| access::is_mirrored(at) || sys::is_readable(at - at % 8);
    // SAFETY: both ends are mapped, a `T` is shorter than a page, and any bytes are one.
    (address != 0 && is_there(address) && is_there(last))
        .then(|| unsafe { ptr::read_unaligned(address as *const T) })
}

/// The start and the length of each buffer in an array of `iovec`.
pub fn vector(array: u64, count: u64) -> impl Iterator<Item = (u64, u64)> {
    elements(array, count.min(MAX_VECTOR))
}

/// The same with no limit on their number.
pub fn elements(array: u64, count: u64) -> impl Iterator<Item = (u64, u64)> {
    (0..count)
        .map_while(move |index| read::<[u64; 2]>(array.wrapping_add(16 * index)).map(Into::into))
}

/// The pointers in an array, less those that are null.
pub fn pointers(array: u64, count: u64) -> impl Iterator<Item = u64> {
    let all = (0..count).map_while(move |index| read::<u64>(array.wrapping_add(8 * index)));
    all.filter(|pointer| *pointer != 0)
}
