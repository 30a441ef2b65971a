//! Leaves the slow closing of descriptors to another process.
//!
//! The kernel takes about a tenth of a second to remove each perf-event uprobe, one at a time,
//! when its last descriptor closes. Nobody should wait half a minute for a prompt.

#![allow(unsafe_code)]

use std::io::{self, Read};

use nix::unistd::{ForkResult, fork, setsid};

/// Runs `close` while a child holds a copy of every descriptor but the standard three. The child
/// then exits, and so does the real closing. Without a child, `close` does it.
///
/// The process must have one thread, and nothing open that another process waits on.
pub fn close_in_background(close: impl FnOnce()) {
    let Ok((mut done, doing)) = io::pipe() else { return close() };
    // SAFETY: there is no other thread, and the child makes only system calls.
    if let Ok(ForkResult::Child) = unsafe { fork() } {
        drop(doing);
        let _ = setsid();
        for stream in 0..=2 {
            // SAFETY: the child never uses the standard streams.
            unsafe { libc::close(stream) };
        }
        let _ = done.read(&mut [0]);
        // SAFETY: ending at once runs none of the parent's destructors.
        unsafe { libc::_exit(0) };
    }
    close();
}
