//! The traced command's process. It is forked early and waits to be released, so that the tracer
//! is watching before its first instruction. If the tracer dies first, the command never starts.

#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{self, SigHandler, Signal};
use nix::unistd::{ForkResult, Pid, fork, getpgid, getpgrp};

use crate::exec::exec;
use crate::failure;
use crate::user::User;

pub struct Child {
    pid: Pid,
    /// Closes on exec. One byte on it says whether the child has its own mount namespace; one the
    /// other way releases it; a last one says that the exec failed.
    socket: UnixStream,
    has_own_mounts: bool,
    status: Option<u8>,
}

impl Child {
    /// The tracer must have one thread.
    pub fn fork(words: &[OsString], user: Option<&User>, own_mounts: bool) -> Result<Self> {
        let (mut socket, childs_end) = UnixStream::pair()?;
        // SAFETY: there is no other thread, so the child may do anything.
        let pid = match unsafe { fork() }.context("cannot start a process")? {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                drop(socket);
                let status = become_command(childs_end, words, user, own_mounts);
                // SAFETY: ending at once runs none of the parent's destructors.
                unsafe { libc::_exit(status.into()) }
            }
        };
        drop(childs_end);
        // Were this signal left ignored, the kernel would discard the child's status.
        // SAFETY: no handler is installed.
        unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let mut answer = [0];
        socket.read_exact(&mut answer).context("the command's process died before it started")?;
        Ok(Self { pid, socket, has_own_mounts: answer == [1], status: None })
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw() as u32
    }

    pub fn has_own_mounts(&self) -> bool {
        self.has_own_mounts
    }

    pub fn release(&mut self) -> Result<()> {
        self.socket.write_all(&[1]).context("the command's process died before it started")
    }

    /// The exit status as a shell gives it, once the command has ended.
    pub fn status(&mut self) -> Result<Option<u8>> {
        if self.status.is_none() {
            let mut raw = 0;
            // SAFETY: `raw` outlives the call. nix's wrapper would lose a real-time signal.
            let reaped = unsafe { libc::waitpid(self.pid.as_raw(), &raw mut raw, libc::WNOHANG) };
            self.status = match Errno::result(reaped).context("cannot wait for the command")? {
                0 => None,
                _ if libc::WIFSIGNALED(raw) => Some(128 + libc::WTERMSIG(raw) as u8),
                _ => Some(libc::WEXITSTATUS(raw) as u8),
            };
        }
        Ok(self.status)
    }

    /// Whether it ended without becoming the command. It has then said why.
    pub fn never_ran(&mut self) -> bool {
        self.status.is_some() && self.socket.read_exact(&mut [0]).is_ok()
    }

    /// Whether it is still in the tracer's process group.
    pub fn shares_group(&self) -> bool {
        getpgid(Some(self.pid)) == Ok(getpgrp())
    }

    pub fn signal(&self, signal: Signal) {
        // After the status is taken, the pid may be another process's.
        if self.status.is_none() {
            let _ = signal::kill(self.pid, signal);
        }
    }
}

/// Returns an exit status if it cannot.
fn become_command(
    mut socket: UnixStream,
    words: &[OsString],
    user: Option<&User>,
    own_mounts: bool,
) -> u8 {
    let has_own_mounts = own_mounts && unshare(CloneFlags::CLONE_NEWNS).is_ok();
    let released =
        socket.write_all(&[has_own_mounts.into()]).and_then(|()| socket.read_exact(&mut [0]));
    if released.is_err() {
        return 1;
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    let error = match user.map_or(Ok(()), |user| user.assume(&mut command)) {
        Ok(()) => exec(&mut command),
        Err(error) => error,
    };
    let _ = socket.write_all(&[1]);
    failure::report(&error)
}
