//! One read or write through a bounce buffer, split into pieces where that changes no semantics.

use std::ffi::c_int;

use libc::iovec;
use nix::errno::Errno;

use super::Direction;
use super::bounce::{self, PIECE};
use super::buffers::Buffers;
use super::descriptor::{appends, file_type, is_byte_stream};

/// A non-blocking stream accepts little at a time, and copying the rest would be wasted.
const STREAM_PIECE: usize = 256 << 10;

/// The flags that mean the same on each piece of a send as on the whole.
const SPLITTABLE_FLAGS: c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL | libc::MSG_MORE;

#[derive(Clone, Copy)]
pub struct Transfer {
    pub fd: c_int,
    pub direction: Direction,
    /// A socket call's `MSG_` flags.
    pub flags: c_int,
}

impl Transfer {
    /// `call` is the real function. It gets a bounce buffer, and the count of bytes moved so far.
    pub fn run(self, buffers: Buffers<'_>, mut call: impl FnMut(&iovec, i64) -> isize) -> isize {
        let mut total = buffers.permitted_len(self.direction);
        if total == 0 && buffers.len() > 0 {
            Errno::EFAULT.set();
            return -1;
        }
        let errno = Errno::last_raw();
        if total > PIECE && self.may_read_less() {
            total = PIECE;
        }
        let piece = if total > STREAM_PIECE { self.longest_piece().min(total) } else { total };
        Errno::set_raw(errno);
        let moved = bounce::with(piece, is_done_on_return(self.flags), |bounce| {
            let mut done = 0;
            loop {
                let len = piece.min(total - done);
                if needs_contents(self.direction, self.flags) {
                    buffers.gather(done, &mut bounce[..len]);
                }
                let part = iovec { iov_base: bounce.as_mut_ptr().cast(), iov_len: len };
                let result = call(&part, done as i64);
                let Ok(moved) = usize::try_from(result) else {
                    return if done == 0 { result } else { done.cast_signed() };
                };
                if self.direction == Direction::In {
                    // The count of a truncated datagram can exceed `len`.
                    buffers.scatter(done, &bounce[..moved.min(len)]);
                }
                done += moved;
                if moved != len || done == total {
                    return done.cast_signed();
                }
            }
        });
        moved.unwrap_or(-1)
    }

    /// A datagram, a device's record and an append must stay whole, and a second read of a stream
    /// could block.
    fn longest_piece(self) -> usize {
        let sends = self.direction == Direction::Out && self.flags & !SPLITTABLE_FLAGS == 0;
        match file_type(self.fd) {
            Some(libc::S_IFREG | libc::S_IFBLK) if !(sends && appends(self.fd)) => PIECE,
            Some(libc::S_IFIFO) if sends => STREAM_PIECE,
            Some(libc::S_IFSOCK) if sends && is_byte_stream(self.fd) => STREAM_PIECE,
            _ => usize::MAX,
        }
    }

    /// Whether it is a read that may return less than there is room for, and lose nothing.
    fn may_read_less(self) -> bool {
        let is_stream = || match file_type(self.fd) {
            Some(libc::S_IFSOCK) => is_byte_stream(self.fd),
            other => other == Some(libc::S_IFIFO),
        };
        self.direction == Direction::In && self.flags & libc::MSG_WAITALL == 0 && is_stream()
    }
}

/// Whether the bounce buffer must start as a copy of the program's. On TCP, `MSG_TRUNC` counts
/// bytes that it does not store.
pub fn needs_contents(direction: Direction, flags: c_int) -> bool {
    direction == Direction::Out || flags & libc::MSG_TRUNC != 0
}

/// Whether the kernel has finished with the buffer when the call returns.
pub fn is_done_on_return(flags: c_int) -> bool {
    flags & libc::MSG_ZEROCOPY == 0
}
