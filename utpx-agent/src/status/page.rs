//! The mapping under the status block.
//!
//! The block is a page of the agent's own data, over which a memfd is mapped. No descriptor
//! stays open: the tracer finds the file among the process's mappings.

#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use utpx_common::status::{Block, FILE_NAME};

use super::BLOCK;
use crate::sys;

const LEN: usize = size_of::<Block>();
const WRITABLE: c_int = libc::PROT_READ | libc::PROT_WRITE;

pub fn map_file() -> nix::Result<()> {
    if sys::max_file_size() < LEN as u64 {
        return Err(Errno::EFBIG);
    }
    let name = CString::new(FILE_NAME).expect("it has no NUL");
    // SAFETY: the name is a C string, and a successful call returns a new descriptor.
    let file = unsafe {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        OwnedFd::from_raw_fd(Errno::result(libc::memfd_create(name.as_ptr(), flags))?)
    };
    nix::unistd::ftruncate(&file, LEN as i64)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    replace_page(libc::MAP_SHARED, file.as_raw_fd())?;
    // The kernel tells a tracer of executable mappings only, so one is made for a moment.
    if let Ok(at) = map(libc::PROT_READ | libc::PROT_EXEC, libc::MAP_PRIVATE, file.as_raw_fd()) {
        // SAFETY: nothing else knows of that mapping.
        unsafe { libc::munmap(at, LEN) };
    }
    Ok(())
}

/// Makes the block this process's own again.
pub fn make_private() -> nix::Result<()> {
    replace_page(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)
}

/// Puts a new page with the same contents in the block's place, in one step.
fn replace_page(flags: c_int, fd: c_int) -> nix::Result<()> {
    let (page, block) = (map(WRITABLE, flags, fd)?, (&raw const BLOCK).cast::<c_void>());
    // SAFETY: the block is a whole page of its own, and keeps its address and its contents.
    unsafe {
        ptr::copy_nonoverlapping(block, page, LEN);
        let moved = libc::mremap(page, LEN, LEN, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, block);
        Errno::result(moved).map(drop).inspect_err(|_| _ = libc::munmap(page, LEN))
    }
}

fn map(protection: c_int, flags: c_int, fd: c_int) -> nix::Result<*mut c_void> {
    // SAFETY: a new mapping, at an address of the kernel's choice.
    Errno::result(unsafe { libc::mmap(ptr::null_mut(), LEN, protection, flags, fd, 0) })
}
