//! A running mirror: the one path by which the program's GPU work gets past it, and what its
//! errors mean for the program.

use std::sync::atomic::{AtomicBool, Ordering};

use utpx_common::settings::Addressing;

use super::Runtime;
use super::driver::Stream;
use super::ffi::{Code, INVALID_VALUE, SUCCESS};
use super::gpu::Gpu;
use crate::addr::HostAddr;
use crate::log::{self, log, log_once};
use crate::mirror::{self, DeviceError, Failure, Fault, Mirror, PagesError, Reason, Work};
use crate::pages::UffdPages;

pub type Admitted<'a> = mirror::Admitted<'a, &'static Gpu, UffdPages>;

pub struct Session {
    pub runtime: &'static Runtime,
    pub gpu: &'static Gpu,
    pub mirror: Mirror<&'static Gpu, UffdPages>,
    /// Everything is demoted and nothing more will be mirrored, so calls need no attention.
    retired: AtomicBool,
    /// Whether that drew a warning.
    pub explained: AtomicBool,
}

impl Session {
    pub fn new(
        runtime: &'static Runtime,
        gpu: &'static Gpu,
        mirror: Mirror<&'static Gpu, UffdPages>,
    ) -> Self {
        Session {
            runtime,
            gpu,
            mirror,
            retired: AtomicBool::new(false),
            explained: AtomicBool::new(false),
        }
    }

    pub fn is_active(&self) -> bool {
        self.mirror.in_use() && !self.retired.load(Ordering::Acquire)
    }

    pub fn rewrites(&self) -> bool {
        self.mirror.addressing() == Addressing::Rewrite
    }

    /// `word` as an address, if it lies where mirrored memory does.
    pub fn in_arena(&self, word: u64) -> Option<HostAddr> {
        Some(HostAddr(word)).filter(|addr| self.mirror.arena().contains(*addr))
    }

    /// Under `rewrite`: the GPU is about to be given memory that holds these words as they are.
    pub fn reveal(&self, words: &[u64]) -> Result<(), Code> {
        let interest = self.runtime.interest(self);
        let found: Vec<_> = interest.matches(words).map(|(_, word)| HostAddr(word)).collect();
        if found.is_empty() { Ok(()) } else { self.mirror.reveal(found).map_err(code_for) }
    }

    /// Readies memory for `work`, lets `queue` put it in `stream`, and remembers that it did.
    /// `queue` must not touch the program's memory, nor have the driver do so.
    pub fn submit(
        &self,
        work: Work<'_>,
        stream: Stream,
        queue: impl FnOnce(&Admitted<'_>) -> Code,
    ) -> Result<(), Code> {
        let context = self.runtime.driver.current_context();
        if !self.gpu.is_home(context) {
            self.runtime.stand_down(|| Reason::OtherContext)?;
        }
        let admitted = self.mirror.admit(work).map_err(code_for)?;
        super::result(queue(&admitted))?;
        if self.gpu.is_home(context) {
            self.gpu.queued(stream).or_else(untracked)?;
        }
        Ok(())
    }

    /// Readies memory for `work` that is only being described, to run later.
    pub fn expose<T>(
        &self,
        work: Work<'_>,
        translate: impl FnOnce(&Admitted<'_>) -> T,
    ) -> Result<T, Code> {
        self.mirror.admit(work).map(|admitted| translate(&admitted)).map_err(code_for)
    }

    pub fn retire(&self, reason: Reason) -> Result<(), Code> {
        if !self.retired.load(Ordering::Acquire) {
            self.mirror.demote_all(reason).map_err(code_for)?;
            self.explained.fetch_or(self.mirror.in_use(), Ordering::Relaxed);
            self.retired.store(true, Ordering::Release);
        }
        Ok(())
    }

    pub fn serve(&self, fault: Result<Fault, PagesError>) {
        match fault.map_err(Into::into).and_then(|fault| self.mirror.fault(fault)) {
            Ok(()) => {}
            Err(mirror::Error::Device(error)) if error.failure == Failure::ShutDown => {
                log::stop(format_args!(
                    "the program uses managed memory after the driver has shut down, in an exit \
                     handler or a destructor, and its contents went with the driver: use it \
                     before `main` returns, or run with UTPX_MODE=HOST"
                ))
            }
            Err(error) => stop(&error),
        }
    }
}

/// What the program's call returns when the mirror could not do its part.
pub fn code_for(error: mirror::Error) -> Code {
    match error {
        mirror::Error::Device(error) => {
            // The other kinds are the program's own, and it would get them without the agent.
            if matches!(error.failure, Failure::OutOfMemory | Failure::Other) {
                log_once!(Warn, "a call fails because the mirror's {error}; try UTPX_MODE=HOST");
            }
            debug_assert_ne!(error.code, SUCCESS);
            error.code
        }
        mirror::Error::NotAllocated(_) => {
            log!(Info, "a call fails because {error}");
            INVALID_VALUE
        }
        mirror::Error::Pages(_) => stop(&error),
    }
}

/// Work that cannot be waited for would let the host read ahead of it, unless it will never run.
pub fn untracked(error: DeviceError) -> Result<(), Code> {
    match error.failure {
        Failure::Crashed | Failure::ShutDown => Ok(()),
        Failure::OutOfMemory | Failure::Other => stop(&error.into()),
    }
}

fn stop(error: &mirror::Error) -> ! {
    let hint = match error {
        mirror::Error::Pages(error) if error.cause.raw_os_error() == Some(libc::EBADF) => {
            " (the program has closed a descriptor of the agent's)"
        }
        _ => "",
    };
    log::stop(format_args!(
        "cannot keep managed memory coherent: {error}{hint}; run with UTPX_MODE=HOST, or without \
         the agent"
    ))
}
