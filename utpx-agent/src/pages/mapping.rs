//! Where the arena's view and alias lie, and how much of them is mapped.
//!
//! Addresses cost nothing, so all of both is mapped at once, unless `ulimit -v` counts them. Then
//! they lie far from where the kernel places mappings, and grow with use.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use utpx_mirror::addr::{AliasAddr, HostAddr, PAGE, Span};
use utpx_mirror::{EXTENT, GRANULE, PagesError};

use super::failed;

#[derive(Clone, Copy, Debug)]
pub struct ArenaLayout {
    /// Of the view.
    pub(super) start: HostAddr,
    pub(super) len: u64,
    /// Whether the GPU's driver reserves each part of the view for the agent before it is mapped.
    /// Otherwise nothing may be there.
    is_reserved: bool,
    /// Under a limit on the address space: how much of the arena may be mapped.
    pub(super) budget: Option<u64>,
}

impl ArenaLayout {
    /// An arena of `len` bytes at addresses that are free. Mapping it fails if they are not.
    pub fn new(start: HostAddr, len: u64, budget: Option<u64>) -> ArenaLayout {
        ArenaLayout { start, len, is_reserved: false, budget }
    }

    /// Makes the view replace whatever is mapped at its addresses.
    ///
    /// # Safety
    ///
    /// The GPU driver must have reserved each part of the view for the agent before it is mapped.
    pub unsafe fn reserved(self) -> ArenaLayout {
        ArenaLayout { is_reserved: true, ..self }
    }

    /// How much of an arena of `len` bytes is mapped from the start.
    pub fn first_len(self, len: u64) -> u64 {
        if self.budget.is_some() { EXTENT } else { len }
    }

    /// Whether an arena of `len` bytes could grow here. The kernel looks for a conflict before it
    /// looks at the limit.
    pub fn has_room_to_grow(start: HostAddr, len: u64) -> bool {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: with these flags the call never replaces a mapping, and it undoes only its own.
        unsafe {
            let at = libc::mmap(start.0 as _, len as usize, libc::PROT_NONE, flags, -1, 0);
            let is_taken = at == libc::MAP_FAILED && Errno::last() == Errno::EEXIST;
            if at != libc::MAP_FAILED {
                libc::munmap(at, len as usize);
            }
            !is_taken
        }
    }

    /// Maps the first part of `file`, which has `len` bytes, and returns where the alias starts.
    pub(super) fn map_first(self, file: &OwnedFd, len: u64) -> Result<AliasAddr, PagesError> {
        let first = Span::at(self.start, self.first_len(len));
        if self.budget.is_some() {
            let alias = AliasAddr(self.start.0 + len);
            return self.map_part(file, first, alias).map(|()| alias);
        }
        let alias = map_aligned(file, len)?;
        self.map_view(file, first, AliasAddr(alias)).map(|()| AliasAddr(alias))
    }

    pub(super) fn map_part(
        self,
        file: &OwnedFd,
        span: Span,
        alias: AliasAddr,
    ) -> Result<(), PagesError> {
        let offset = span.start - self.start;
        // SAFETY: with this flag the call never replaces a mapping.
        unsafe { map(file, alias.0, offset, span.len(), libc::MAP_FIXED_NOREPLACE) }?;
        self.map_view(file, span, alias)
    }

    /// On failure, unmaps the alias that has just been made for it.
    fn map_view(self, file: &OwnedFd, span: Span, alias: AliasAddr) -> Result<(), PagesError> {
        let flags = if self.is_reserved { libc::MAP_FIXED } else { libc::MAP_FIXED_NOREPLACE };
        // SAFETY: only a reservation of the agent's is replaced, and nothing knows of the alias.
        unsafe {
            map(file, span.start.0, span.start - self.start, span.len(), flags)
                .map(drop)
                .inspect_err(|_| _ = libc::munmap(alias.0 as _, span.len() as usize))
        }
    }

    /// Undoes `map_first`. The GPU may still know the view's addresses, so they stay taken.
    ///
    /// # Safety
    ///
    /// Nothing may use either mapping again.
    pub(super) unsafe fn unmap_first(self, alias: AliasAddr, len: u64) {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        let len = self.first_len(len) as usize;
        // SAFETY: the caller's promise.
        unsafe {
            libc::mmap(self.start.0 as *mut c_void, len, libc::PROT_NONE, flags, -1, 0);
            libc::munmap(alias.0 as *mut c_void, len);
        }
    }
}

/// Maps a part of `file` in place of what is at `at`.
///
/// # Safety
///
/// The range must be the arena's, and not in use.
pub unsafe fn replace(file: &OwnedFd, at: u64, offset: u64, len: u64) -> Result<(), PagesError> {
    // After `mlockall`, a new mapping counts against `ulimit -l` until it is unlocked.
    // SAFETY: the caller's promise.
    unsafe {
        match map(file, at, offset, len, libc::MAP_FIXED) {
            Err(error) if error.cause.raw_os_error() == Some(libc::EAGAIN) && len > PAGE => {
                let half = (len / 2).next_multiple_of(PAGE);
                replace(file, at, offset, half)?;
                replace(file, at + half, offset + half, len - half)
            }
            result => result.map(|_| _ = libc::munlock(at as _, len as usize)),
        }
    }
}

/// # Safety
///
/// With `MAP_FIXED`, as for [`replace`].
unsafe fn map(
    file: &OwnedFd,
    at: u64,
    offset: u64,
    len: u64,
    flags: c_int,
) -> Result<u64, PagesError> {
    let (len, flags, fd) = (len as usize, libc::MAP_SHARED | flags, file.as_raw_fd());
    // SAFETY: the caller's promise; the advice changes no contents.
    unsafe {
        let at = libc::mmap(at as _, len, libc::PROT_NONE, flags, fd, offset.cast_signed());
        if at == libc::MAP_FAILED {
            return Err(failed("mmap")(Errno::last()));
        }
        for advice in [libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
            Errno::result(libc::madvise(at, len, advice)).map_err(failed("madvise"))?;
        }
        Ok(at as u64)
    }
}

/// Anywhere that huge pages can be mapped. The kernel aligns a mapping only where they are its default.
fn map_aligned(file: &OwnedFd, len: u64) -> Result<u64, PagesError> {
    // SAFETY: `room` replaces nothing, nothing else knows of it, and the rest happens within it.
    unsafe {
        let room = map(file, 0, 0, len + GRANULE, 0)?;
        let at = room.next_multiple_of(GRANULE);
        let mapped = replace(file, at, 0, len);
        let kept = if mapped.is_ok() { len } else { 0 };
        for (start, end) in [(room, at), (at + kept, room + len + GRANULE)] {
            libc::munmap(start as *mut c_void, (end - start) as usize);
        }
        mapped.map(|()| at)
    }
}
