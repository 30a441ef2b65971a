//! A standard stream that an interrupt can give up on. The tracer takes its signals as data, so a
//! plain write to a pipe that nobody reads would leave it deaf to them.

use std::cell::Cell;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::signals::Interrupts;

/// How long a reader may still take over each piece once there is an interrupt.
const GRACE_MILLISECONDS: u16 = 300;

pub struct Outlet {
    stream: OwnedFd,
    interrupt: OwnedFd,
    /// Whether an interrupt has been taken already that counts here.
    was_interrupted: Rc<Cell<bool>>,
    has_given_up: bool,
}

impl Outlet {
    /// If it `is_patient`, only an interrupt that comes while it waits counts.
    pub fn new(stream: BorrowedFd, interrupts: &Interrupts, is_patient: bool) -> io::Result<Self> {
        Ok(Self {
            stream: stream.try_clone_to_owned()?,
            interrupt: interrupts.as_fd().try_clone_to_owned()?,
            was_interrupted: if is_patient { Rc::default() } else { interrupts.any_taken() },
            has_given_up: false,
        })
    }
}

impl Write for Outlet {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = PollFd::new(self.stream.as_fd(), PollFlags::POLLOUT);
        let mut fds = [room, PollFd::new(self.interrupt.as_fd(), PollFlags::POLLIN)];
        if !self.has_given_up && !self.was_interrupted.get() {
            poll(&mut fds, PollTimeout::NONE)?;
        }
        if self.has_given_up || poll(&mut fds[..1], GRACE_MILLISECONDS)? == 0 {
            self.has_given_up = true;
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        // A pipe that has room takes this much without waiting.
        Ok(nix::unistd::write(&self.stream, &bytes[..bytes.len().min(libc::PIPE_BUF)])?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
