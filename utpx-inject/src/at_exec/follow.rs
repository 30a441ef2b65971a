//! Follows a chosen process through its `exec`, to the loader's first instruction.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use utpx_linux::process::ProcessHandle;
use utpx_linux::{procfs, regular_file};

use super::blocked::BlockedExec;
use super::pending::{self, PendingExec};
use super::priority::RealTimePriority;
use super::{reexec, stack};
use crate::agent::Agent;
use crate::error::{Error, Result, failed, refused};
use crate::tracee::{Backoff, Stop, Tracee};
use crate::{Settings, target};

const LIMIT: Duration = Duration::from_secs(10);
/// An `exec` that has taken this long has probably failed. Interrupting it at once could fail it,
/// on a filesystem in user space.
const USUAL_EXEC: Duration = Duration::from_millis(250);

pub fn inject(
    blocked: &BlockedExec,
    start: &PendingExec,
    agent: &Agent,
    settings: &Settings,
) -> Result<ProcessHandle> {
    let target = ProcessHandle::pin(start.pid).ok_or(Error::Gone)?;
    let mode = start.executable.metadata().map_or(0, |metadata| metadata.mode());
    if mode & (libc::S_ISUID | libc::S_ISGID) != 0 {
        return Err(target::privileged());
    }
    if start.preloads_agent() {
        return Err(refused!("it preloads the agent itself, and needs no other"));
    }
    target::check_free(blocked.tid)?;
    target::check_limits(start.pid)?;

    let deadline = Instant::now() + LIMIT;
    let mut tracee = follow(blocked, &target, deadline)?;
    if pending::interpreter(&start.executable).is_some() {
        // The script itself is watched, and `env` only starts its real interpreter.
        if program_name(target.pid).is_some_and(|name| name == Path::new("env")) {
            tracee.resume(Stop::Interrupt)?;
            wait_for_exec(&mut tracee, &target, deadline, deadline)?;
        }
    } else {
        let program = regular_file::locate(&procfs::path(target.pid, "exe"));
        let is_it = program.is_ok_and(|(it, _)| pending::is_same_file(&it, &start.executable));
        if !is_it || !was_decided_on(start) {
            return Err(refused!("it did not start the watched program, so it needs no agent"));
        }
    }
    stack::preload(&tracee, agent, settings, deadline).map(|()| target)
}

/// An `exec` can fail, and be followed at once by one with other arguments or variables.
fn was_decided_on(start: &PendingExec) -> bool {
    let joined = |words: &[OsString]| {
        words.iter().flat_map(|it| [it.as_bytes(), b"\0"]).collect::<Vec<_>>().concat()
    };
    let read = |entry| fs::read(procfs::path(start.pid, entry)).unwrap_or_default();
    read("environ") == joined(&start.environment)
        && read("cmdline").ends_with(&joined(start.arguments.get(1..).unwrap_or_default()))
}

fn follow(blocked: &BlockedExec, target: &ProcessHandle, deadline: Instant) -> Result<Tracee> {
    if !blocked.is_blocked() {
        return Err(failed!("the decision took too long, and it has started; inject by its pid"));
    }
    // Seizing may have to wait for the `exec`, and is then in a race with the new program.
    let priority = RealTimePriority::ahead_of(blocked.tid);
    blocked.expect_seizer();
    let mut tracee = Tracee::seize(blocked.tid)?;
    let patience = if blocked.is_blocked() { USUAL_EXEC } else { Duration::ZERO };
    blocked.release();
    wait_for_exec(&mut tracee, target, Instant::now() + patience, deadline)?;
    drop(priority);
    reexec::if_only_loading(&tracee, deadline)?;
    Ok(tracee)
}

/// Leaves the thread interrupted: at the start of a new program, unless it had got further.
fn wait_for_exec(
    tracee: &mut Tracee,
    target: &ProcessHandle,
    interrupt_at: Instant,
    deadline: Instant,
) -> Result<()> {
    let (tid, mut backoff) = (tracee.tid, Backoff::new());
    while Instant::now() < deadline {
        // The thread that makes the call takes over the process's id. The kernel then wants that
        // stop waited for, before it answers under the new id.
        if tid != target.pid {
            let own_stops = WaitPidFlag::WSTOPPED | WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD;
            let _ = waitid(
                Id::Pid(Pid::from_raw(target.pid.cast_signed())),
                own_stops | WaitPidFlag::WNOHANG,
            );
        }
        for tid in [target.pid, tid] {
            tracee.tid = tid;
            match tracee.stop() {
                Some(Stop::Interrupt | Stop::Group) => {
                    return tracee.interrupted(deadline).map(drop);
                }
                Some(Stop::Exec) => {
                    tracee.interrupt().and_then(|()| tracee.resume(Stop::Exec))?;
                    return tracee.interrupted(deadline).map(drop);
                }
                Some(other) => tracee.resume(other)?,
                None if Instant::now() >= interrupt_at => _ = tracee.interrupt(),
                None => {}
            }
        }
        if !target.has_pid() || (tid == target.pid && !target::is_alive(tid)) {
            return Err(Error::Gone);
        }
        backoff.pause();
    }
    Err(failed!("it has not started in time; inject by its pid"))
}

fn program_name(pid: u32) -> Option<PathBuf> {
    Some(fs::read_link(procfs::path(pid, "exe")).ok()?.file_name()?.into())
}
