//! A file in the worker's memory.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use anyhow::{Context, Result, ensure};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

const PAGE: usize = 4 << 10;

pub struct Mapped {
    start: NonNull<c_void>,
    len: NonZeroUsize,
}

impl Mapped {
    /// The mapping is shared, because the kernel plants every tracer's probes in a private one.
    pub fn new(file: &File, limit: u64) -> Result<Self> {
        let len = file.metadata()?.len();
        ensure!(len <= limit, "it is over the limit of {limit} bytes");
        let len = NonZeroUsize::new(len as usize).context("it is empty")?;
        // SAFETY: the kernel chooses the address, so no memory is replaced.
        let start =
            unsafe { mmap(None, len, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, file, 0) }?;
        Ok(Self { start, len })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping is readable, and lasts as long as `self`. The file's owner can change
        // it or cut it short, which gives wrong answers or SIGBUS. That is why only the worker, which
        // has no rights but reading and whose answers are checked, may come here.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.len.get()) }
    }

    /// The physical page that holds the file's start, if `pagemap` shows such things.
    pub fn first_page(&self, pagemap: &File) -> Option<u64> {
        std::hint::black_box(self.bytes()[0]);
        let mut entry = [0; 8];
        pagemap.read_exact_at(&mut entry, (self.start.addr().get() / PAGE * 8) as u64).ok()?;
        let entry = u64::from_ne_bytes(entry);
        let (is_present, page) = (entry >> 63 != 0, entry & ((1 << 55) - 1));
        (is_present && page != 0).then_some(page)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and nothing borrows from it any more.
        let _ = unsafe { munmap(self.start, self.len.get()) };
    }
}
