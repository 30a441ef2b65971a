//! The process's own memory: the mappings that the simulator makes, and raw access to bytes.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::{io, ptr};

pub const PAGE: u64 = 4096;
const RESERVED: i32 = libc::MAP_PRIVATE | libc::MAP_NORESERVE;

/// An address in the CPU's address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuAddress(u64);

impl CpuAddress {
    /// # Safety
    ///
    /// The bytes that the simulator is asked to access from here must stay mapped until it has
    /// done so, and no Rust reference may cover them.
    pub unsafe fn new(address: u64) -> Self {
        Self(address)
    }

    /// For a range that AMD's driver shares with the GPU, and withdraws when it is unmapped.
    pub(crate) fn shared(address: u64) -> Self {
        Self(address)
    }

    pub fn get(self) -> u64 {
        self.0
    }

    pub(crate) fn add(self, offset: u64) -> Self {
        Self(self.0 + offset)
    }

    pub(crate) fn copy_from(self, src: Self, len: u64) {
        // SAFETY: both ranges are mapped and unreferenced, as `new` requires. They may overlap.
        unsafe { ptr::copy(src.0 as *const u8, self.0 as *mut u8, len as usize) }
    }

    /// Repeats `pattern` over `len` bytes, which are a whole number of patterns.
    pub(crate) fn fill(self, pattern: &[u8], len: u64) {
        if len == 0 {
            return;
        }
        self.write(pattern);
        let mut done = pattern.len() as u64;
        while done < len {
            let step = done.min(len - done);
            self.add(done).copy_from(self, step);
            done += step;
        }
    }

    /// The address, if the program has `len` bytes of readable pages there.
    pub fn if_readable(address: u64, len: u64) -> Option<Self> {
        Self(address).advise(len, libc::MADV_POPULATE_READ).ok().map(|()| Self(address))
    }

    /// Whether the program has mappings, with any protection, for all of a page-aligned range.
    pub fn is_mapped(range: &Range<u64>) -> bool {
        let len = (range.end - range.start) as usize;
        // SAFETY: with this flag the call only looks for holes.
        unsafe { libc::msync(range.start as *mut c_void, len, libc::MS_ASYNC) == 0 }
    }

    pub(crate) fn read(self, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        Self(bytes.as_mut_ptr() as u64).copy_from(self, len);
        bytes
    }

    pub(crate) fn write(self, bytes: &[u8]) {
        self.copy_from(Self(bytes.as_ptr() as u64), bytes.len() as u64);
    }

    /// Faults in the pages under `len` bytes for writing, as pinning them does.
    pub(crate) fn populate(self, len: u64) -> io::Result<()> {
        self.advise(len, libc::MADV_POPULATE_WRITE)
    }

    /// `populate` is one of the two kinds of advice that fault pages in.
    fn advise(self, len: u64, populate: i32) -> io::Result<()> {
        let start = self.0 - self.0 % PAGE;
        let len = (self.0 + len - start) as usize;
        // SAFETY: this advice changes no byte, and fails on a range that lacks the access.
        let advise = |len| unsafe { libc::madvise(start as *mut c_void, len, populate) } == 0;
        // Before Linux 5.14 it fails even on an empty range, so a read is tried instead.
        let is_known = || advise(0);
        let pages = || (start..start + len as u64).step_by(PAGE as usize);
        let done = advise(len) || !is_known() && pages().all(|page| Self(page).is_readable());
        if done { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn is_readable(self) -> bool {
        let mut byte = 0u8;
        let to = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        let from = libc::iovec { iov_base: self.0 as *mut c_void, iov_len: 1 };
        // SAFETY: the kernel checks the source, and writes only `byte`.
        unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) == 1 }
    }
}

/// A range of the CPU's address space, unmapped on drop with anything mapped over it.
#[derive(Debug)]
pub struct Pages {
    start: u64,
    len: u64,
}

impl Pages {
    /// Zeroed memory.
    pub(crate) fn new(len: u64) -> Option<Self> {
        Self::map(0, len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE)
    }

    /// Zeroed memory that `mremap` can map a second time.
    pub fn shared(len: u64) -> Option<Self> {
        Self::map(0, len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED)
    }

    /// Inaccessible addresses, at `hint` if that is free. `align` is a power of two.
    pub(crate) fn reserve(hint: u64, len: u64, align: u64) -> Option<Self> {
        let len = len.checked_next_multiple_of(PAGE)?;
        let hinted = (hint != 0).then(|| Self::map(hint, len, libc::PROT_NONE, RESERVED));
        if let Some(pages) =
            hinted.flatten().filter(|it| it.start == hint && hint.is_multiple_of(align))
        {
            return Some(pages);
        }
        let padded = len.checked_add(align - PAGE)?;
        let mut pages = Self::map(hint, padded, libc::PROT_NONE, RESERVED)?;
        let start = pages.start.next_multiple_of(align);
        drop(Self { start: pages.start, len: start - pages.start });
        drop(Self { start: start + len, len: pages.start + padded - (start + len) });
        (pages.start, pages.len) = (start, len);
        Some(pages)
    }

    fn map(hint: u64, len: u64, protection: i32, flags: i32) -> Option<Self> {
        let flags = flags | libc::MAP_ANONYMOUS;
        // SAFETY: without `MAP_FIXED`, a new mapping replaces nothing.
        let start = unsafe { libc::mmap(hint as _, len as usize, protection, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { start: start as u64, len })
    }

    pub(crate) fn start(&self) -> CpuAddress {
        CpuAddress(self.start)
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: `self` owns the range, and whoever uses it holds `self`.
            unsafe { libc::munmap(self.start as *mut c_void, self.len as usize) };
        }
    }
}
