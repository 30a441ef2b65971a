//! Asks the kernel what its userfaultfd can do for this user.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

const USER_MODE_ONLY: i32 = 1;
const API: u64 = 0xaa;
const UFFDIO_API: libc::Ioctl = 0xc018_aa3f;
const FEATURE_MINOR_SHMEM: u64 = 1 << 10;

pub struct Support {
    pub serves_system_calls: bool,
    pub has_minor_faults: bool,
}

pub fn support() -> nix::Result<Support> {
    let full = create(0);
    let serves_system_calls = full.is_ok();
    let fd = full.or_else(|_| create(USER_MODE_ONLY))?;
    // The version, the features, and the requests that it takes.
    let mut handshake = [API, 0, 0];
    // SAFETY: the request reads and writes three words.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), UFFDIO_API, handshake.as_mut_ptr()) })?;
    Ok(Support { serves_system_calls, has_minor_faults: handshake[1] & FEATURE_MINOR_SHMEM != 0 })
}

fn create(flags: i32) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes only flags.
    let fd =
        Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | flags) })?;
    // SAFETY: a result that is no error is a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
