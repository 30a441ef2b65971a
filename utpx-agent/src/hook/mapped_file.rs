//! A library's file, mapped and not read: it can be over a gigabyte, of which a few pages matter.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::{io, ptr, slice};

pub struct MappedFile {
    at: *mut c_void,
    len: usize,
}

impl MappedFile {
    /// The mapping is shared, because the kernel plants a uprobe's `int3` in every private one.
    pub fn open(path: &Path) -> io::Result<MappedFile> {
        let file = File::open(path)?;
        let (fd, len) = (file.as_raw_fd(), file.metadata()?.len() as usize);
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let at =
            unsafe { libc::mmap(ptr::null_mut(), len, libc::PROT_READ, libc::MAP_SHARED, fd, 0) };
        if at == libc::MAP_FAILED {
            Err(io::Error::last_os_error())
        } else {
            Ok(MappedFile { at, len })
        }
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping lives as long as `self`. The process runs this file's code, so it
        // already depends on nobody rewriting the file.
        unsafe { slice::from_raw_parts(self.at.cast(), self.len) }
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it is left.
        unsafe { libc::munmap(self.at, self.len) };
    }
}
