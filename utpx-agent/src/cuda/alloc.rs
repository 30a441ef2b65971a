//! Allocating and freeing: managed memory, and the program's own memory beside the mirror's.

use std::fmt;

use utpx_common::api::Arg;
use utpx_common::settings::{Choice, Fallback, Mode};

use super::driver::{Code, Context, Driver, INVALID_VALUE, OUT_OF_MEMORY};
use super::session::{Session, code_for};
use super::{Cuda, forward, start};
use crate::addr::{HostAddr, PAGE, Span};
use crate::hook::{Call, Staged};
use crate::log::{log, log_once};
use crate::mirror::{DeviceError, Reason};
use crate::stats::{STATUS, size};
use crate::{config, lifecycle};

/// `CU_MEM_ATTACH_GLOBAL` and `CU_MEM_ATTACH_HOST`.
const ATTACH_FLAGS: [u32; 2] = [1, 2];

/// Why an allocation gets no mirror.
enum Unmirrored {
    /// Under a page: flags and counters, which the host and running kernels may share.
    Small,
    NotStarted,
    Refused(Reason),
    LargerThanDevice,
    ArenaFull,
    Device(DeviceError),
}

impl fmt::Display for Unmirrored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Unmirrored::Small => write!(f, "it is smaller than a page"),
            Unmirrored::NotStarted => write!(f, "the mirror could not start"),
            Unmirrored::Refused(reason) => reason.fmt(f),
            Unmirrored::LargerThanDevice => write!(f, "it is larger than the device's memory"),
            Unmirrored::ArenaFull => {
                write!(f, "the mirror has run out of addresses (raise `ulimit -v` or `ulimit -f`)")
            }
            Unmirrored::Device(error) => error.fmt(f),
        }
    }
}

pub fn managed(cuda: &'static Cuda, call: &mut Call, out: Arg, len: Arg) -> Result<(), Code> {
    let config = config::get();
    // The flags follow the size.
    let (flags, len) = (call.word(len + 1) as u32, call.word(len));
    let device = cuda.driver.current_device().map_err(|error| error.code)?;
    let result = call.pointer(out).filter(|_| len > 0 && ATTACH_FLAGS.contains(&flags));
    let result = result.ok_or(INVALID_VALUE)?;
    let context = cuda.driver.current_context();
    lifecycle::engage();

    let fallback = match config.mode {
        Mode::Host => Fallback::Host,
        Mode::Mirror => match mirror(cuda, context, len)? {
            Ok(start) => {
                result.write(start.0);
                return Ok(());
            }
            Err(cause) => {
                explain(&cause, len, config.fallback);
                config.fallback
            }
        },
    };
    match fallback {
        Fallback::Native => {
            forward_staged(call, &[out])?;
            STATUS.native.add(1);
        }
        Fallback::Host => {
            let start = cuda.driver.allocate_pinned(len).map_err(|error| error.code)?;
            cuda.pinned.insert(Span::at(start, len), context, device);
            STATUS.host.add(1);
            result.write(start.0);
        }
        Fallback::Fail => {
            STATUS.refused.add(1);
            return Err(OUT_OF_MEMORY);
        }
    }
    Ok(())
}

fn mirror(
    cuda: &'static Cuda,
    context: Context,
    len: u64,
) -> Result<Result<HostAddr, Unmirrored>, Code> {
    if len < PAGE {
        return Ok(Err(Unmirrored::Small));
    }
    if cuda.session.get().is_none() {
        if let Some(reason) = cuda.refusal.get() {
            return Ok(Err(Unmirrored::Refused(*reason)));
        }
        // Outside the `OnceLock`: a thread that holds the loader's lock may be waiting on that.
        cuda.library.pin();
    }
    let session = cuda.session.get_or_init(|| {
        let started = start::start(cuda, context);
        started.inspect_err(|error| log!(Warn, "managed memory is not mirrored: {error}")).ok()
    });
    let Some(session) = session else { return Ok(Err(Unmirrored::NotStarted)) };

    let mut refusal = Ok(());
    let start = session.mirror.allocate(len, |in_use| {
        refusal = accept(cuda, session, context, len, in_use);
        refusal.is_ok()
    });
    Ok(refusal.and(start.map_err(code_for)?.ok_or(Unmirrored::ArenaFull)))
}

fn accept(
    cuda: &Cuda,
    session: &Session,
    context: Context,
    len: u64,
    in_use: bool,
) -> Result<(), Unmirrored> {
    if let Some(reason) = cuda.refusal.get() {
        return Err(Unmirrored::Refused(*reason));
    }
    if !session.gpu.is_home(context) {
        if in_use {
            return Err(Unmirrored::Refused(Reason::OtherContext));
        }
        session.gpu.move_home(context).map_err(Unmirrored::Device)?;
    }
    match session.gpu.describe() {
        Some((_, _, total)) if len <= total => Ok(()),
        _ => Err(Unmirrored::LargerThanDevice),
    }
}

fn explain(cause: &Unmirrored, len: u64, fallback: Fallback) {
    let what = format_args!(
        "a managed allocation of {} goes to {}={}, since {cause}",
        size(len),
        Fallback::VARIABLE,
        fallback.name()
    );
    match (cause, fallback) {
        (_, Fallback::Fail) => log_once!(Warn, "{what}; it fails as out of memory"),
        // Routine, or warned of already.
        (Unmirrored::Small | Unmirrored::NotStarted, _) => log!(Debug, "{what}"),
        _ => log_once!(Warn, "{what}"),
    }
}

pub fn free(cuda: &Cuda, call: &Call, pointer: Arg, host: bool) -> Result<(), Code> {
    let addr = HostAddr(call.word(pointer));
    if let Some(session) = cuda.session().filter(|session| session.in_arena(addr.0).is_some()) {
        return if host { Err(INVALID_VALUE) } else { session.mirror.free(addr).map_err(code_for) };
    }
    match cuda.pinned.find(addr) {
        None => forward(call),
        Some(found) if host || found.span.start != addr => Err(INVALID_VALUE),
        Some(_) => {
            let found = cuda.pinned.remove(addr).ok_or(INVALID_VALUE)?;
            let freed = cuda.driver.within(found.context, || cuda.driver.free_pinned(addr));
            freed.map_err(|error| error.code)
        }
    }
}

/// The program's own allocation, of `device_bytes` if it is on the device. Mirrors give up their
/// device pages rather than have it fail.
pub fn own(
    driver: &Driver,
    session: &Session,
    call: &mut Call,
    outs: &[Arg],
    device_bytes: Option<u64>,
) -> Result<(), Code> {
    loop {
        let result = forward_staged(call, outs);
        let (Err(OUT_OF_MEMORY), Some(wanted)) = (result, device_bytes) else { return result };
        // A request that would fail anyway, as an allocator's probing does, must cost nothing.
        let Ok((free, _)) = driver.memory() else { return result };
        let at_home = session.gpu.is_home(driver.current_context());
        if !(at_home && session.mirror.make_room(wanted.saturating_sub(free)).map_err(code_for)?) {
            return result;
        }
    }
}

/// Forwards a call whose results go through `outs`. They may lie in a closed block, and the driver
/// must not fault while it holds locks that serving the fault needs.
fn forward_staged(call: &mut Call, outs: &[Arg]) -> Result<(), Code> {
    let mut staged = Staged::from_words(vec![0; outs.len()]);
    let base = staged.address();
    let targets: Vec<_> = outs.iter().map(|out| (*out, call.pointer(*out))).collect();
    for ((out, _), index) in targets.iter().zip(0..).filter(|((_, to), _)| to.is_some()) {
        call.set_word(*out, base + index * 8);
    }
    let result = forward(call);
    for ((out, target), value) in targets.into_iter().zip(staged.words()) {
        let Some(target) = target else { continue };
        call.set_word(out, target.address().0);
        if result.is_ok() {
            target.write(*value);
        }
    }
    result
}
