//! Injection into a running process.
//!
//! One thread is hijacked, at a point where it holds none of libc's locks, only to start a new one.
//! That loads the agent like any other thread of the program's, and offers the patches. The
//! injector writes them with every thread stopped, and the agent then enables its hooks.

mod hijack;
mod patch;
mod program;
mod safe_point;
mod stub;

use std::collections::HashSet;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use utpx_common::injection::{Arrival, state};
use utpx_common::status;
use utpx_linux::memfd::MappedMemfd;
use utpx_linux::process::ProcessHandle;
use utpx_linux::procfs;
use utpx_model::recorded::AgentStatus;

use self::hijack::HijackedThread;
use self::program::Program;
use self::stub::Mailbox;
use crate::agent::{Agent, AgentSource, is_agent};
use crate::error::{Error, Result, failed};
use crate::target::AuxVector;
use crate::tracee::{Backoff, Tracee};
use crate::{Settings, seccomp, target};

/// For each of: finding a thread, and its calls.
const STEP_LIMIT: Duration = Duration::from_secs(5);
/// The thread that loads the agent competes with all of the program's, and none is stopped meanwhile.
const LOAD_LIMIT: Duration = Duration::from_secs(20);
/// For when the injector itself is blocked, as by memory that a stalled filesystem backs.
const LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Injected,
    AlreadyThere,
}

/// Any thread may call this. It takes no child's exit status, and returns within 30 s.
pub fn into_running(
    target: &ProcessHandle,
    source: AgentSource,
    settings: &Settings,
) -> Result<Outcome> {
    let (target, settings, start) = (*target, settings.clone(), Instant::now());
    let (done, outcome) = mpsc::channel();
    // Tracees belong to a thread, and its exit detaches those that never stopped.
    let tracer = thread::Builder::new().name("utpx-inject".into()).spawn(move || {
        let _ = done.send(inject_across_execs(&target, source, &settings));
    });
    let tracer = tracer.map_err(|error| failed!("cannot start a thread: {error}; try again"))?;
    while start.elapsed() < LIMIT {
        match outcome.recv_timeout(Duration::from_millis(200)) {
            Err(RecvTimeoutError::Timeout) => release_dead_threads(&target),
            outcome => {
                let _ = tracer.join();
                let outcome = outcome.map_err(|_| failed!("the injector has a bug; report it"))?;
                return outcome.map_err(|error| explain(error, &target));
            }
        }
    }
    Err(failed!("it does not answer; inject again"))
}

/// A step can fail in any way when the process ends under it, or the thread that it was using.
fn explain(error: Error, target: &ProcessHandle) -> Error {
    match (error, target::threads(target)) {
        (_, Err(gone)) => gone,
        (Error::Gone, Ok(_)) => failed!("a thread ended or started a program; inject again"),
        (error, Ok(_)) => error,
    }
}

/// An `exec` waits until the threads that it has killed are reaped, and seizing waits for the
/// `exec`.
fn release_dead_threads(target: &ProcessHandle) {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::__WALL;
    for tid in target::tasks(target.pid).into_iter().filter(|tid| *tid != target.pid) {
        if target::state(tid) == Some('Z') {
            let _ = waitid(Id::Pid(Pid::from_raw(tid.cast_signed())), flags);
        }
    }
}

/// A process that is just starting may run another program by the end of an attempt.
fn inject_across_execs(
    target: &ProcessHandle,
    source: AgentSource,
    settings: &Settings,
) -> Result<Outcome> {
    let (deadline, mut backoff) = (Instant::now() + STEP_LIMIT, Backoff::new());
    let program = || AuxVector::read(target::threads(target).ok()?[0]).ok();
    loop {
        let before = program();
        let outcome = inject(target, source, settings);
        let was_in_exec =
            || program() != before || before.as_ref().is_some_and(AuxVector::is_blank);
        if outcome.is_ok() || Instant::now() > deadline || !was_in_exec() {
            return outcome;
        }
        backoff.pause();
    }
}

fn inject(target: &ProcessHandle, source: AgentSource, settings: &Settings) -> Result<Outcome> {
    let step = || Instant::now() + STEP_LIMIT;
    let threads = target::threads(target)?;
    if has_agent(threads[0]) {
        return Ok(Outcome::AlreadyThere);
    }
    threads.iter().try_for_each(|tid| target::check_free(*tid))?;
    target::check_limits(threads[0])?;
    let program = Program::read(threads[0], step())?;
    let agent = Agent::load(source)?;
    agent.check_glibc(program.version)?;
    check_filters(target, &threads, settings, step())?;

    let tracee = safe_point::find(target, &program, step())?;
    seccomp::check(&tracee, settings)?;
    let hijacked = HijackedThread::new(&tracee, &program, step())?;
    let started = hijacked
        .remote
        .deliver(agent, Arrival::Late, settings)
        .and_then(|file| stub::start_loader(&hijacked.remote, &program, &file, settings));
    let returned = hijacked.restore();
    drop(tracee);
    let mailbox = started?;
    returned?;
    finish(target, &program, &mailbox)
}

/// An agent that an injection left unfinished does not count: the next one finishes it.
fn has_agent(tid: u32) -> bool {
    match MappedMemfd::find(tid, status::FILE_NAME).find_map(|it| AgentStatus::decode(&it.read()?))
    {
        Some(status) => status.active,
        None => procfs::regions(tid).unwrap_or_default().iter().any(|region| {
            region.executable && is_agent(&region.path) && !region.path.starts_with("/memfd:utpx")
        }),
    }
}

/// The agent will run on every thread. Those with as many filters are taken to have the same ones.
fn check_filters(
    target: &ProcessHandle,
    threads: &[u32],
    settings: &Settings,
    deadline: Instant,
) -> Result<()> {
    let mut seen = HashSet::new();
    for tid in threads {
        if seccomp::confinement(*tid).is_some_and(|filters| seen.insert(filters))
            && let Some(tracee) = Tracee::seize_and_interrupt(target, *tid)?
        {
            tracee.interrupted(deadline)?;
            seccomp::check(&tracee, settings)?;
        }
    }
    Ok(())
}

fn finish(target: &ProcessHandle, program: &Program, mail: &Mailbox) -> Result<Outcome> {
    let mut now = mail.wait(0, Instant::now() + LOAD_LIMIT)?;
    if now == state::OFFERED {
        let patched = mail.sites().and_then(|sites| patch::apply(target, &program.memory, &sites));
        mail.answer()?;
        patched?;
        now = mail.wait(state::ANSWERED, Instant::now() + STEP_LIMIT)?;
    }
    match now {
        state::ACTIVE => Ok(Outcome::Injected),
        state::ALREADY_ACTIVE => Ok(Outcome::AlreadyThere),
        _ => Err(failed!("the agent cannot start: {}", mail.message())),
    }
}
