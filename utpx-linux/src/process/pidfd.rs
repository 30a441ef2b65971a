//! A pidfd: a descriptor that refers to one process, even after its pid is reused.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

/// `struct pidfd_info` in its first size: a mask, a cgroup, eleven ids, and the status.
type Info = [u32; 16];
const PIDFD_GET_INFO: libc::Ioctl = nix::request_code_readwrite!(0xff, 11, size_of::<Info>());
const INFO_EXIT: u32 = 1 << 3;

pub struct Pidfd {
    pub pid: u32,
    fd: OwnedFd,
}

impl Pidfd {
    pub(super) fn open(pid: u32) -> Option<Self> {
        // SAFETY: the call takes only numbers.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }).ok()?;
        // SAFETY: the call succeeded, so this is a new descriptor.
        Some(Self { pid, fd: unsafe { OwnedFd::from_raw_fd(fd as RawFd) } })
    }

    /// The exit status in `wait`'s encoding. `Ok(None)` until the process is reaped, and an error
    /// on kernels without `PIDFD_GET_INFO`.
    pub fn status(&self) -> nix::Result<Option<i32>> {
        let mut info: Info = [0; 16];
        info[0] = INFO_EXIT;
        // SAFETY: the request reads and writes as many bytes as `info` has.
        Errno::result(unsafe { libc::ioctl(self.fd.as_raw_fd(), PIDFD_GET_INFO, &raw mut info) })?;
        Ok((info[0] & INFO_EXIT != 0).then_some(info[15] as i32))
    }

    pub fn is_reaped(&self) -> bool {
        let no_information = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: signal 0 is only a check, and the call accepts a null pointer.
        let sent = unsafe {
            libc::syscall(libc::SYS_pidfd_send_signal, self.fd.as_raw_fd(), 0, no_information, 0)
        };
        Errno::result(sent) == Err(Errno::ESRCH)
    }
}

/// It polls as readable once the process has exited.
impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
