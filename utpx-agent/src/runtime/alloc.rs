//! A managed allocation: what the mode makes of it, and the fallback when it cannot.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use utpx_common::api::Arg;
use utpx_common::settings::{Choice, Fallback, Mode};
use utpx_mirror::addr::{DeviceAddr, HostAddr, PAGE, Span};
use utpx_mirror::{DeviceError, Reason};

use super::driver::Context;
use super::environment::LOST_ATOMICS;
use super::failure::code_for;
use super::ffi::{Code, INVALID_VALUE, OUT_OF_MEMORY};
use super::own::forward_staged;
use super::session::Session;
use super::unmirrored::Home;
use super::{Runtime, advise, forward, start};
use crate::hook::{Call, Pointer};
use crate::log::{log, log_once};
use crate::stats::{self, size};
use crate::status::STATUS;
use crate::{config, got, state, sys};

/// Attached globally, or to the host.
const ATTACH_FLAGS: [u32; 2] = [1, 2];

/// Why the mode does not get an allocation.
#[derive(Debug, thiserror::Error)]
enum Declined {
    /// Flags and counters, which the host and running kernels may share.
    #[error("it is smaller than a page")]
    Small,
    #[error("the mirror could not start")]
    NotStarted,
    #[error("{0}")]
    Refused(Reason),
    #[error("it is larger than the device's memory (allocate less, or use a larger device)")]
    LargerThanDevice,
    #[error("the mirror has run out of addresses (raise `ulimit -v` or `ulimit -f`)")]
    ArenaFull,
    #[error(
        "this GPU shares the host's memory and needs no mirror, so the agent stays out of the way \
         (name a UTPX_MODE to overrule that)"
    )]
    Integrated,
    #[error("UTPX_MODE=DEVICE is for HIP only (use MIRROR)")]
    NotHip,
    #[error(
        "UTPX_MODE=DEVICE needs device memory that the host can reach (enable a resizable BAR, or \
         use MIRROR)"
    )]
    Invisible,
    #[error("UTPX_MODE=ADVISE needs real managed memory, which that setting rules out")]
    NotNative,
    #[error(transparent)]
    Device(#[from] DeviceError),
}

struct Request {
    runtime: &'static Runtime,
    len: u64,
    context: Context,
    device: c_int,
    result: Pointer,
}

pub fn managed(
    runtime: &'static Runtime,
    call: &mut Call,
    out: Arg,
    size: Arg,
) -> Result<(), Code> {
    let (config, driver) = (config::get(), &runtime.driver);
    // The flags follow the size.
    let (len, flags) = (call.word(size), call.word(size + 1) as u32);
    if len == 0 && driver.constants().answers_empty_allocations {
        return forward(call);
    }
    let device = driver.current_device().map_err(|error| error.code)?;
    let result = call.pointer(out).filter(|_| len > 0 && ATTACH_FLAGS.contains(&flags));
    let result = result.ok_or(INVALID_VALUE)?;
    let request = Request { runtime, len, context: driver.current_context(), device, result };
    // A child that was forked before any allocation has no shared status block yet.
    stats::share();
    state::watch_fork_and_exit();

    let placed = match config.mode {
        _ if !config.mode_is_named && driver.is_integrated(device) => Err(Declined::Integrated),
        Mode::Mirror => request.mirror()?,
        Mode::Device => request.on_device(),
        Mode::Host => return request.pinned(),
        Mode::Advise if config.fallback != Fallback::Native => Err(Declined::NotNative),
        Mode::Advise if len < PAGE => Err(Declined::Small),
        Mode::Advise => {
            let span = request.native(call, out)?;
            advise::allocation(driver, span, request.context, device);
            return Ok(());
        }
    };
    let Err(cause) = placed else { return Ok(()) };
    request.explain(&cause, config.fallback);
    match config.fallback {
        Fallback::Native => request.native(call, out).map(|_| STATUS.native.add(1)),
        Fallback::Host => request.pinned(),
        Fallback::Fail => {
            STATUS.refused.add(1);
            Err(OUT_OF_MEMORY)
        }
    }
}

impl Request {
    fn native(&self, call: &mut Call, out: Arg) -> Result<Span, Code> {
        forward_staged(call, &[out])?;
        Ok(self.record(HostAddr(self.result.read()), Home::Native))
    }

    fn pinned(&self) -> Result<(), Code> {
        let start = self.runtime.driver.allocate_pinned(self.len).map_err(|error| error.code)?;
        self.result.write(self.record(start, Home::Pinned).start.0);
        STATUS.host.add(1);
        let driver = &self.runtime.driver;
        if driver
            .within(self.context, || Ok(driver.has_host_atomics(self.device)))
            .is_ok_and(|it| !it)
        {
            log_once!(
                Warn,
                "a managed allocation of {} is host memory: {LOST_ATOMICS}",
                size(self.len)
            );
        }
        Ok(())
    }

    fn on_device(&self) -> Result<(), Declined> {
        let driver = &self.runtime.driver;
        if !driver.constants().may_show_device_memory {
            return Err(Declined::NotHip);
        }
        let start = driver.within(self.context, || {
            let at = driver.dialect.allocate(DeviceAddr(0), self.len, self.device)?;
            let release = || driver.dialect.release(at, self.len, false);
            if !sys::is_readable(at.0) {
                return release().map(|()| None);
            }
            let stream = driver.constants().default_stream;
            let zeroed = driver
                .queue_zero(at, self.len, stream)
                .and_then(|()| driver.wait_for_stream(stream));
            zeroed.inspect_err(|_| _ = release()).map(|()| Some(HostAddr(at.0)))
        })?;
        self.result.write(self.record(start.ok_or(Declined::Invisible)?, Home::Device).start.0);
        STATUS.device.add(1);
        Ok(())
    }

    fn record(&self, start: HostAddr, home: Home) -> Span {
        let span = Span::at(start, self.len);
        self.runtime.unmirrored.insert(span, self.context, self.device, home);
        span
    }

    fn mirror(&self) -> Result<Result<(), Declined>, Code> {
        let runtime = self.runtime;
        if self.len < PAGE {
            return Ok(Err(Declined::Small));
        }
        if runtime.session.get().is_none() {
            if let Some(reason) = runtime.refusal.get() {
                return Ok(Err(Declined::Refused(*reason)));
            }
            // Outside the `OnceLock`: a thread that holds the loader's lock may be waiting on that.
            runtime.library.keep_loaded();
            got::rebind_lazy_slots();
        }
        let session = runtime.session.get_or_init(|| {
            let started = start::start(runtime, self.context);
            started.inspect_err(|error| log!(Warn, "managed memory is not mirrored: {error}")).ok()
        });
        let Some(session) = session else { return Ok(Err(Declined::NotStarted)) };

        let mut accepted = Ok(());
        let start = session.mirror.allocate(self.len, |in_use| {
            accepted = self.accept(session, in_use);
            accepted.is_ok()
        });
        let start = accepted.and(start.map_err(code_for)?.ok_or(Declined::ArenaFull));
        Ok(start.map(|start| self.result.write(start.0)))
    }

    fn accept(&self, session: &Session, in_use: bool) -> Result<(), Declined> {
        if let Some(reason) = self.runtime.refusal.get() {
            return Err(Declined::Refused(*reason));
        }
        if !session.gpu.is_home(self.context) {
            if in_use {
                return Err(Declined::Refused(Reason::OtherContext));
            }
            session.gpu.move_home(self.context)?;
        }
        match session.gpu.describe() {
            Some((_, _, total)) if self.len <= total => Ok(()),
            _ => Err(Declined::LargerThanDevice),
        }
    }

    fn explain(&self, cause: &Declined, fallback: Fallback) {
        let what = format_args!(
            "a managed allocation of {} goes to {}={}, since {cause}",
            size(self.len),
            Fallback::VARIABLE,
            fallback.name()
        );
        let session = self.runtime.session();
        let explained = session.is_some_and(|session| session.explained.load(Ordering::Relaxed));
        match (cause, fallback) {
            (_, Fallback::Fail) => log_once!(Warn, "{what}; it fails as out of memory"),
            // Routine, or warned of already.
            (Declined::Small | Declined::NotStarted, _) => log!(Debug, "{what}"),
            (Declined::Refused(_), _) if explained => log!(Debug, "{what}"),
            _ => log_once!(Warn, "{what}"),
        }
    }
}
