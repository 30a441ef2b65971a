//! Queries of the program's file descriptors, which may be invalid.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::MaybeUninit;

pub fn file_type(fd: c_int) -> Option<libc::mode_t> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: the call fills `status` if it succeeds.
    unsafe { (libc::fstat(fd, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }
        .map(|status| status.st_mode & libc::S_IFMT)
}

pub fn appends(fd: c_int) -> bool {
    // SAFETY: this command takes no argument, and changes nothing.
    unsafe { libc::fcntl(fd, libc::F_GETFL) & libc::O_APPEND != 0 }
}

pub fn is_byte_stream(socket: c_int) -> bool {
    let option = |name| {
        let (mut value, mut len): (c_int, _) = (-1, size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the call writes at most `len` bytes to `value`.
        unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, name, (&raw mut value).cast(), &mut len)
        };
        value
    };
    option(libc::SO_TYPE) == libc::SOCK_STREAM && option(libc::SO_PROTOCOL) != libc::IPPROTO_SCTP
}
