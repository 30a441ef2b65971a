//! How processes end that are not the daemon's children.
//!
//! From Linux 6.15 a pidfd keeps the status. Before that, only the process connector tells it.

use std::collections::HashMap;
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;

use super::connector::Connector;
use super::pidfd::Pidfd;

const CRASHES: [Signal; 7] = {
    use Signal::*;
    [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Succeeded,
    Failed(i32),
    Crashed(Signal),
    /// From outside; or else it is not known.
    Killed,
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

    /// Forgets the processes that have ended, and returns how they did.
    pub fn endings(&mut self) -> Vec<(u32, T, Ending)> {
        let mut fds: Vec<_> =
            self.watched.iter().map(|(it, _)| PollFd::new(it.as_fd(), PollFlags::POLLIN)).collect();
        let _ = poll(&mut fds, PollTimeout::ZERO);
        // The connector speaks after the pidfd does, but before the process can be gone.
        let is_gone = |(fd, (process, _)): (&PollFd, &(Pidfd, T))| {
            fd.any() == Some(true) && process.is_reaped()
        };
        let gone: Vec<_> = fds.iter().zip(&self.watched).map(is_gone).collect();
        let failures = self.connector.iter().flat_map(Connector::failures);
        let is_watched = |pid| self.watched.iter().any(|(process, _)| process.pid == pid);
        self.told.extend(failures.filter(|(pid, _)| is_watched(*pid)));

        let mut gone = gone.into_iter();
        let ended = self.watched.extract_if(.., |(process, _)| {
            gone.next() == Some(true) || self.told.contains_key(&process.pid)
        });
        let ended: Vec<_> = ended.collect();
        let ending = |(process, token): (Pidfd, T)| {
            let status = match self.connector {
                Some(_) => Some(self.told.remove(&process.pid).unwrap_or(0)),
                None => process.status().ok().flatten(),
            };
            (process.pid, token, status.map_or(Ending::Killed, Ending::of))
        };
        ended.into_iter().map(ending).collect()
    }
}

impl Ending {
    /// A handler of the program's own may end it with a shell's status for the signal.
    fn of(status: i32) -> Self {
        let code = libc::WEXITSTATUS(status);
        let signal = if libc::WIFSIGNALED(status) { libc::WTERMSIG(status) } else { code - 128 };
        match Signal::try_from(signal) {
            Ok(signal) if CRASHES.contains(&signal) => Self::Crashed(signal),
            _ if status == 0 => Self::Succeeded,
            Err(_) if libc::WIFEXITED(status) => Self::Failed(code),
            _ => Self::Killed,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    const CASES: [(&str, Ending); 7] = [
        ("kill -SEGV $$", Ending::Crashed(Signal::SIGSEGV)),
        ("exit 134", Ending::Crashed(Signal::SIGABRT)),
        ("kill -KILL $$", Ending::Killed),
        ("kill -TERM $$", Ending::Killed),
        ("exit 143", Ending::Killed),
        ("exit 1", Ending::Failed(1)),
        ("exit 0", Ending::Succeeded),
    ];

    #[test]
    fn a_crash_is_told_from_a_kill_and_from_a_failure_in_each_way_that_the_machine_has() {
        let (usual, state) = Exits::new();
        let ways =
            [state.ok().map(|()| usual), Connector::open().ok().map(|it| Exits::with(Some(it)))];
        for mut exits in ways.into_iter().flatten() {
            for (command, _) in CASES {
                let script = format!("ulimit -c 0; read line; {command}");
                let mut child =
                    Command::new("sh").args(["-c", &script]).stdin(Stdio::piped()).spawn().unwrap();
                exits.watch(Pidfd::open(child.id()).unwrap(), command);
                child.wait().unwrap();
            }
            let endings = exits.endings().into_iter().map(|(_, command, ending)| (command, ending));
            assert_eq!(endings.collect::<Vec<_>>(), CASES);
        }
        assert_eq!(Ending::of(libc::SIGRTMIN()), Ending::Killed);
    }
}
