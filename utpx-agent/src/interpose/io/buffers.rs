//! The program's buffers for one call, treated as one sequence of bytes.

#![allow(unsafe_code)]

use std::{ptr, slice};

use libc::iovec;

use super::{Direction, may_be_closed};
use crate::runtime::access::{self, Access};

/// The most that Linux moves in one call.
const MAX_TRANSFER: usize = 0x7fff_f000;

#[derive(Clone, Copy)]
pub struct Buffers<'call>(&'call [iovec]);

impl<'call> Buffers<'call> {
    /// `None` for an array that the kernel refuses.
    ///
    /// # Safety
    ///
    /// Unless it is null, the array and its buffers must be valid for the call that they were
    /// passed to, and only that call's accesses may be made.
    pub unsafe fn new(array: *const iovec, count: usize) -> Option<Self> {
        if count == 0 {
            return Some(Buffers(&[]));
        }
        if array.is_null() || !array.is_aligned() || count > libc::UIO_MAXIOV as usize {
            return None;
        }
        // SAFETY: the caller's promise.
        let parts = unsafe { slice::from_raw_parts(array, count) };
        let is_valid = |part: &iovec| {
            isize::try_from(part.iov_len).is_ok_and(|len| len == 0 || !part.iov_base.is_null())
        };
        parts.iter().all(is_valid).then_some(Buffers(parts))
    }

    pub fn may_be_closed(self) -> bool {
        may_be_closed(self.0.as_ptr()) || self.0.iter().any(|part| may_be_closed(part.iov_base))
    }

    pub fn need_copy(self, direction: Direction) -> bool {
        may_be_closed(self.0.as_ptr()) || self.0.iter().any(|it| direction.needs_copy(it.iov_base))
    }

    /// As much of them as one call can move.
    pub fn len(self) -> usize {
        self.0.iter().fold(0, |len, part| (len + part.iov_len).min(MAX_TRANSFER))
    }

    /// The same, up to the first page that the program has protected against the call.
    pub fn permitted_len(self, direction: Direction) -> usize {
        let needed = if direction == Direction::In { Access::Write } else { Access::Read };
        let mut len = 0;
        for part in self.0 {
            let permitted =
                access::permitted_len(part.iov_base as u64, part.iov_len as u64, needed);
            len = (len + permitted as usize).min(MAX_TRANSFER);
            if permitted < part.iov_len as u64 {
                break;
            }
        }
        len
    }

    /// Fills `bounce` with the bytes that follow the first `skip`.
    pub fn gather(self, skip: usize, bounce: &mut [u8]) {
        self.each_run(skip, bounce.len(), |run, at, len| {
            // SAFETY: the run is in a buffer that `new` was promised, and `bounce` is not.
            unsafe { ptr::copy_nonoverlapping(run, bounce[at..].as_mut_ptr(), len) }
        });
    }

    /// The reverse of `gather`.
    pub fn scatter(self, skip: usize, bounce: &[u8]) {
        self.each_run(skip, bounce.len(), |run, at, len| {
            // SAFETY: as in `gather`.
            unsafe { ptr::copy_nonoverlapping(bounce[at..].as_ptr(), run, len) }
        });
    }

    /// Visits the runs that make up `len` bytes after `skip`: the start, offset and length of each.
    fn each_run(self, mut skip: usize, len: usize, mut visit: impl FnMut(*mut u8, usize, usize)) {
        let mut done = 0;
        for part in self.0 {
            let skipped = skip.min(part.iov_len);
            let run = (part.iov_len - skipped).min(len - done);
            if run > 0 {
                visit(part.iov_base.cast::<u8>().wrapping_add(skipped), done, run);
            }
            skip -= skipped;
            done += run;
        }
    }
}
