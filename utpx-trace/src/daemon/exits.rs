//! How processes end that are not the daemon's children.
//!
//! From Linux 6.15 a pidfd keeps the status. Before that, only the process connector tells it.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;

use super::connector::Connector;

/// `struct pidfd_info` in its first size: a mask, a cgroup, eleven ids, and the status.
type Info = [u32; 16];
const PIDFD_GET_INFO: libc::Ioctl = 0xc040_ff0b;
const INFO_EXIT: u32 = 1 << 3;

const CRASHES: [Signal; 7] = {
    use Signal::*;
    [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS]
};

/// Stays with one process.
pub struct Pidfd {
    pub pid: u32,
    fd: OwnedFd,
}

impl Pidfd {
    pub fn open(pid: u32) -> Option<Self> {
        // SAFETY: the call takes only numbers.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }).ok()?;
        // SAFETY: a result that is no error is a new descriptor.
        Some(Self { pid, fd: unsafe { OwnedFd::from_raw_fd(fd as RawFd) } })
    }

    fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(self.fd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    /// As `wait` gives it. `Ok(None)` until the process is reaped, and an error on older kernels.
    fn status(&self) -> nix::Result<Option<i32>> {
        let mut info: Info = [0; 16];
        info[0] = INFO_EXIT;
        // SAFETY: the request reads and writes as many bytes as `info` has.
        Errno::result(unsafe { libc::ioctl(self.fd.as_raw_fd(), PIDFD_GET_INFO, &raw mut info) })?;
        Ok((info[0] & INFO_EXIT != 0).then_some(info[15] as i32))
    }
}

pub struct Exits<T> {
    watched: Vec<(Pidfd, T)>,
    connector: Option<Connector>,
    /// What the connector has told of the watched processes.
    told: HashMap<u32, i32>,
}

impl<T> Exits<T> {
    /// With an error if crashes cannot be seen on this machine.
    pub fn new() -> (Self, nix::Result<()>) {
        let connector =
            (crate::probe::kernel_version() < [6, 15, 0]).then(Connector::open).transpose();
        let state = connector.as_ref().map(drop).map_err(|error| *error);
        (Self::with(connector.ok().flatten()), state)
    }

    fn with(connector: Option<Connector>) -> Self {
        Self { watched: Vec::new(), connector, told: HashMap::new() }
    }

    pub fn watch(&mut self, process: Pidfd, token: T) {
        self.watched.push((process, token));
    }

    /// Forgets the processes that have ended, and returns those that crashed, with how.
    pub fn crashes(&mut self) -> Vec<(u32, T, String)> {
        let failures = self.connector.iter().flat_map(Connector::failures);
        let is_watched = |pid| self.watched.iter().any(|(process, _)| process.pid == pid);
        self.told.extend(failures.filter(|(pid, _)| is_watched(*pid)));

        let (mut crashes, mut running) = (Vec::new(), Vec::new());
        for (process, token) in self.watched.drain(..) {
            let status = match self.told.remove(&process.pid) {
                Some(status) => Some(status),
                // The connector speaks just after the pidfd does, and before the process is reaped.
                None if !process.has_ended() || is_zombie(&process) => {
                    running.push((process, token));
                    continue;
                }
                None if self.connector.is_some() => None,
                None => process.status().ok().flatten(),
            };
            crashes.extend(status.and_then(crash).map(|how| (process.pid, token, how)));
        }
        self.watched = running;
        crashes
    }
}

/// Whether it has yet to be reaped.
fn is_zombie(process: &Pidfd) -> bool {
    let no_information = std::ptr::null::<libc::siginfo_t>();
    // SAFETY: signal 0 is only a check, and the call accepts a null pointer.
    let sent = unsafe {
        libc::syscall(libc::SYS_pidfd_send_signal, process.fd.as_raw_fd(), 0, no_information, 0)
    };
    Errno::result(sent) != Err(Errno::ESRCH)
}

/// A handler of the program's own may end it with a shell's status for the signal.
fn crash(status: i32) -> Option<String> {
    let number = if libc::WIFSIGNALED(status) {
        libc::WTERMSIG(status)
    } else {
        libc::WEXITSTATUS(status) - 128
    };
    let signal = Signal::try_from(number).ok().filter(|signal| CRASHES.contains(signal))?;
    Some(format!("it died of {signal}"))
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    fn crashes_among(mut exits: Exits<&'static str>) -> Vec<(&'static str, String)> {
        for ending in
            ["kill -SEGV $$", "kill -KILL $$", "kill -TERM $$", "exit 1", "exit 134", "exit"]
        {
            let script = format!("ulimit -c 0; read line; {ending}");
            let mut child =
                Command::new("sh").args(["-c", &script]).stdin(Stdio::piped()).spawn().unwrap();
            exits.watch(Pidfd::open(child.id()).unwrap(), ending);
            child.wait().unwrap();
        }
        let crashes = exits.crashes();
        assert!(exits.watched.is_empty());
        crashes.into_iter().map(|(_, ending, how)| (ending, how)).collect()
    }

    #[test]
    fn a_fault_or_an_abort_is_a_crash_and_a_kill_or_a_failure_is_not() {
        let expected = [
            ("kill -SEGV $$", "it died of SIGSEGV".into()),
            ("exit 134", "it died of SIGABRT".into()),
        ];
        let (usual, state) = Exits::new();
        let ways =
            [state.ok().map(|()| usual), Connector::open().ok().map(|it| Exits::with(Some(it)))];
        for exits in ways.into_iter().flatten() {
            assert_eq!(crashes_among(exits), expected);
        }
        assert_eq!(
            [libc::SIGBUS, libc::SIGINT, 0].map(|status| crash(status).is_some()),
            [true, false, false]
        );
    }
}
