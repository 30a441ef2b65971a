//! `utpx-trace -- CMD`: traces a new command and its descendants from their first call.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::Signal;
use utpx_collect::session::Reach;
use utpx_model::recorded::Raw;

use super::child::Child;
use super::signals::Interrupts;
use super::tracer::{Files, Tracer};
use super::{Deadline, TraceArgs};
use crate::failure;
use crate::user::User;

/// How long an interrupted command gets to end before the report is written without it.
const GRACE: Duration = Duration::from_secs(2);

/// How long descendants may outlive the command before the user is told what keeps the tracer.
const PATIENCE: Duration = Duration::from_secs(1);

/// Returns the command's exit status.
pub fn trace(args: &TraceArgs, user: Option<&User>) -> Result<u8> {
    let files = Files::open(args, user)?;
    let mut child = Child::fork(&args.command, user, !args.no_hold)?;
    let interrupts = Interrupts::catch()?;
    let command = args.command.iter().map(|word| Raw::new(word.as_encoded_bytes())).collect();
    let mut tracer =
        Tracer::new(Reach::Family { root: child.pid(), command }, args, files, &interrupts)?;
    if child.has_own_mounts() {
        tracer.session.hold_loads(child.pid());
    }
    // These are then safe in a container, or on a filesystem, that the hold does not cover.
    tracer.session.foresee();
    child.release()?;

    let interrupted = follow(&mut tracer, &mut child, &interrupts, args.duration)?;
    let own_status = tracer.finish(interrupted.is_some(), !child.never_ran())?;
    drop(tracer);

    let status = match (child.status()?, interrupted) {
        (Some(status), _) => status,
        (None, Some(signal)) => {
            failure::note(&format!("the command is still running, as pid {}", child.pid()));
            128 + signal as u8
        }
        (None, None) => outlast(&mut child, &interrupts)?,
    };
    Ok(if status == 0 { own_status } else { status })
}

/// Traces until the whole family has ended, the time is up or the user interrupts. Returns the
/// signal that the user sent.
fn follow(
    tracer: &mut Tracer,
    child: &mut Child,
    interrupts: &Interrupts,
    duration: Option<Duration>,
) -> Result<Option<Signal>> {
    let time_limit = Deadline::after(duration);
    let mut interrupted: Option<(Signal, Deadline)> = None;
    let mut patience = None;
    loop {
        tracer.step(interrupts)?;
        if let Some(signal) = relay(interrupts, child)? {
            let wait = if interrupted.is_none() { GRACE } else { Duration::ZERO };
            interrupted = Some((signal, Deadline::after(Some(wait))));
        }
        let ended = child.status()?.is_some();
        if (ended && tracer.session.is_deserted())
            || tracer.is_dismissed
            || time_limit.has_passed()
            || interrupted.is_some_and(|(_, grace)| grace.has_passed())
        {
            return Ok(interrupted.map(|(signal, _)| signal));
        }
        if ended && patience.get_or_insert(Deadline::after(Some(PATIENCE))).has_passed() {
            failure::note("the command has ended, but not its children; Ctrl-C ends the trace");
            patience = Some(Deadline::after(None));
        }
    }
}

/// Waits for a command that is no longer traced.
fn outlast(child: &mut Child, interrupts: &Interrupts) -> Result<u8> {
    loop {
        if let Some(status) = child.status()? {
            return Ok(status);
        }
        let _ = poll(&mut [PollFd::new(interrupts.as_fd(), PollFlags::POLLIN)], 50u8);
        relay(interrupts, child)?;
    }
}

/// Takes an interrupt, if there is one, and sees that the command gets it once.
fn relay(interrupts: &Interrupts, child: &Child) -> Result<Option<Signal>> {
    let Some(interrupt) = interrupts.take()? else { return Ok(None) };
    if !(interrupt.from_terminal && child.shares_group()) {
        child.signal(interrupt.signal);
    }
    Ok(Some(interrupt.signal))
}
