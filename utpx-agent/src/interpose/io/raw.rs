//! The same I/O calls, made through `syscall`.

#![allow(unsafe_code)]
#![allow(non_upper_case_globals, reason = "libc names the numbers so")]

use std::ffi::c_long;

use libc::{
    SYS_pread64, SYS_preadv, SYS_preadv2, SYS_pwrite64, SYS_pwritev, SYS_pwritev2, SYS_read,
    SYS_readv, SYS_recvfrom, SYS_recvmmsg, SYS_recvmsg, SYS_sendmmsg, SYS_sendmsg, SYS_sendto,
    SYS_write, SYS_writev,
};

use super::exports::*;
use crate::runtime::access;

/// Makes the call through the agent's wrapper of libc's function. `None` passes it on unchanged.
///
/// # Safety
/// The arguments must be valid for that system call.
pub unsafe fn system_call(number: c_long, [a, b, c, d, e, f]: [u64; 6]) -> Option<u64> {
    let is_plain = matches!(number, SYS_read | SYS_write | SYS_pread64 | SYS_pwrite64);
    if !access::has_mirrors() || (is_plain && !access::is_mirrored(b)) {
        return None;
    }
    let (fd, len, offset) = (a as i32, c as usize, d.cast_signed());
    // SAFETY: each function takes what its system call does.
    let call = || unsafe {
        Some(match number {
            SYS_read => read(fd, b as _, len),
            SYS_write => write(fd, b as _, len),
            SYS_pread64 => pread(fd, b as _, len, offset),
            SYS_pwrite64 => pwrite(fd, b as _, len, offset),
            SYS_readv => readv(fd, b as _, c as _),
            SYS_writev => writev(fd, b as _, c as _),
            SYS_preadv => preadv(fd, b as _, c as _, offset),
            SYS_pwritev => pwritev(fd, b as _, c as _, offset),
            SYS_preadv2 => preadv2(fd, b as _, c as _, offset, f as _),
            SYS_pwritev2 => pwritev2(fd, b as _, c as _, offset, f as _),
            SYS_recvfrom => recvfrom(fd, b as _, len, d as _, e as _, f as _),
            SYS_sendto => sendto(fd, b as _, len, d as _, e as _, f as _),
            SYS_recvmsg => recvmsg(fd, b as _, c as _),
            SYS_sendmsg => sendmsg(fd, b as _, c as _),
            SYS_recvmmsg => recvmmsg(fd, b as _, c as _, d as _, e as _) as isize,
            SYS_sendmmsg => sendmmsg(fd, b as _, c as _, d as _) as isize,
            _ => return None,
        })
    };
    call().map(|result| result as u64)
}
