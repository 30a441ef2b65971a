//! A blocking write that a signal can cancel. The tracer reads its signals from a signalfd, so a
//! plain write to a full pipe would keep it from ever noticing them.

use std::cell::Cell;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::signals::Interrupts;

/// After an interrupt, how long each write may still wait for the reader.
const GRACE_MILLISECONDS: u16 = 300;

#[derive(Clone, Copy)]
pub enum CancelOn {
    /// Also one that the tracer has already read.
    AnyInterrupt,
    /// Only one that the tracer has not read yet.
    PendingInterrupt,
}

pub struct InterruptibleWriter {
    stream: OwnedFd,
    interrupt: OwnedFd,
    /// Under [`CancelOn::AnyInterrupt`], whether the tracer has already read one.
    was_interrupted: Rc<Cell<bool>>,
    is_cancelled: bool,
}

impl InterruptibleWriter {
    pub fn new(
        stream: BorrowedFd,
        interrupts: &Interrupts,
        cancel_on: CancelOn,
    ) -> io::Result<Self> {
        Ok(Self {
            stream: stream.try_clone_to_owned()?,
            interrupt: interrupts.as_fd().try_clone_to_owned()?,
            was_interrupted: match cancel_on {
                CancelOn::AnyInterrupt => interrupts.any_taken(),
                CancelOn::PendingInterrupt => Rc::default(),
            },
            is_cancelled: false,
        })
    }
}

impl Write for InterruptibleWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let writable = PollFd::new(self.stream.as_fd(), PollFlags::POLLOUT);
        let mut fds = [writable, PollFd::new(self.interrupt.as_fd(), PollFlags::POLLIN)];
        if !self.is_cancelled && !self.was_interrupted.get() {
            poll(&mut fds, PollTimeout::NONE)?;
        }
        if self.is_cancelled || poll(&mut fds[..1], GRACE_MILLISECONDS)? == 0 {
            self.is_cancelled = true;
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        // A pipe that polls as writable accepts this much without blocking.
        Ok(nix::unistd::write(&self.stream, &bytes[..bytes.len().min(libc::PIPE_BUF)])?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
