//! A file's cached attributes. A plain `stat` can block indefinitely on an NFS or FUSE server.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

pub fn cached(file: BorrowedFd) -> io::Result<libc::statx> {
    let flags = libc::AT_EMPTY_PATH | libc::AT_STATX_DONT_SYNC;
    // SAFETY: the structure is made of integers.
    let mut found: libc::statx = unsafe { std::mem::zeroed() };
    // SAFETY: the path is a C string, and `found` outlives the call.
    Errno::result(unsafe {
        libc::statx(file.as_raw_fd(), c"".as_ptr(), flags, libc::STATX_BASIC_STATS, &raw mut found)
    })?;
    Ok(found)
}
