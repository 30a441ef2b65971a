//! The signals that end a trace. They are blocked, and read from a signalfd.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use utpx_linux::procfs;

pub struct Interrupts {
    fd: SignalFd,
    any_taken: Rc<Cell<bool>>,
}

#[derive(Clone, Copy)]
pub struct Interrupt {
    pub signal: Signal,
    /// A terminal sends SIGINT to its whole foreground process group. SIGHUP may reach only one
    /// process.
    pub from_terminal: bool,
}

impl Interrupts {
    pub fn catch() -> Result<Self> {
        let mut signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        // A blocked signal reaches the signalfd even if it is ignored, as this one is under nohup.
        if !procfs::ignores(std::process::id(), Signal::SIGHUP) {
            signals.add(Signal::SIGHUP);
        }
        // A write past `ulimit -f` then fails with an error, and does not kill the tracer.
        SigSet::from(Signal::SIGXFSZ).thread_block()?;
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let fd = signals.thread_block().and_then(|()| SignalFd::with_flags(&signals, flags));
        fd.map(|fd| Self { fd, any_taken: Rc::default() }).context("cannot catch signals")
    }

    pub fn any_taken(&self) -> Rc<Cell<bool>> {
        self.any_taken.clone()
    }

    pub fn take(&self) -> Result<Option<Interrupt>> {
        let Some(info) = self.fd.read_signal()? else { return Ok(None) };
        self.any_taken.set(true);
        let signal = Signal::try_from(info.ssi_signo as i32)?;
        let from_terminal = signal == Signal::SIGINT && info.ssi_code == libc::SI_KERNEL;
        Ok(Some(Interrupt { signal, from_terminal }))
    }
}

impl AsFd for Interrupts {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
