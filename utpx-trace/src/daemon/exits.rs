//! How processes end that are not the daemon's children.
//!
//! From Linux 6.15 a pidfd keeps the status. Before that, only the process connector tells it.
//! Both follow a process through an exec, which leaves the agent behind, so a watch ends there.

use std::collections::HashMap;
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use utpx_collect::session::{Cause, Succession};
use utpx_linux::connector::ProcessConnector;
use utpx_linux::process::Pidfd;
use utpx_linux::{clock, kernel};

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

struct Watch<T> {
    process: Pidfd,
    token: T,
    /// A later exec under its pid is this process's. `None` once the pid has gone to another.
    since: Option<u64>,
}

pub struct Exits<T> {
    watched: Vec<Watch<T>>,
    connector: Option<ProcessConnector>,
    /// What the connector has told of the watched processes.
    told: HashMap<u32, i32>,
}

impl<T> Exits<T> {
    /// With an error if crashes cannot be seen on this machine.
    pub fn new() -> (Self, nix::Result<()>) {
        let connector = (kernel::version() < [6, 15, 0]).then(ProcessConnector::open).transpose();
        let state = connector.as_ref().map(drop).map_err(|error| *error);
        (Self::with(connector.ok().flatten()), state)
    }

    fn with(connector: Option<ProcessConnector>) -> Self {
        Self { watched: Vec::new(), connector, told: HashMap::new() }
    }

    pub fn watch(&mut self, process: Pidfd, token: T) {
        self.watched.push(Watch { process, token, since: Some(clock::now()) });
    }

    /// Forgets a process that has become another program. Successions must come in the order of
    /// their times.
    pub fn note_succession(&mut self, Succession { pid, time, cause }: Succession) {
        let is_its =
            |watch: &Watch<T>| watch.process.pid == pid && watch.since.is_some_and(|it| it < time);
        match cause {
            Cause::Exec => self.watched.retain(|watch| !is_its(watch)),
            Cause::Fork => {
                self.watched.iter_mut().filter(|it| is_its(it)).for_each(|it| it.since = None);
            }
        }
    }

    /// Forgets the processes that have ended, and returns how they did.
    pub fn endings(&mut self) -> Vec<(u32, T, Ending)> {
        let mut fds: Vec<_> = self
            .watched
            .iter()
            .map(|it| PollFd::new(it.process.as_fd(), PollFlags::POLLIN))
            .collect();
        let _ = poll(&mut fds, PollTimeout::ZERO);
        // The connector speaks after the pidfd does, but before the process can be gone.
        let is_gone =
            |(fd, watch): (&PollFd, &Watch<T>)| fd.any() == Some(true) && watch.process.is_reaped();
        let gone: Vec<_> = fds.iter().zip(&self.watched).map(is_gone).collect();
        let failures = self.connector.iter().flat_map(ProcessConnector::failures);
        let is_watched = |pid| self.watched.iter().any(|watch| watch.process.pid == pid);
        self.told.extend(failures.filter(|(pid, _)| is_watched(*pid)));

        let mut gone = gone.into_iter();
        let ended = self.watched.extract_if(.., |watch| {
            gone.next() == Some(true) || self.told.contains_key(&watch.process.pid)
        });
        let ended: Vec<_> = ended.collect();
        let ending = |Watch { process, token, .. }| {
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

    use utpx_linux::process::ProcessHandle;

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
        let ways = [
            state.ok().map(|()| usual),
            ProcessConnector::open().ok().map(|it| Exits::with(Some(it))),
        ];
        for mut exits in ways.into_iter().flatten() {
            for (command, _) in CASES {
                let script = format!("ulimit -c 0; read line; {command}");
                let mut child =
                    Command::new("sh").args(["-c", &script]).stdin(Stdio::piped()).spawn().unwrap();
                exits.watch(ProcessHandle::pin(child.id()).unwrap().pidfd().unwrap(), command);
                child.wait().unwrap();
            }
            let endings = exits.endings().into_iter().map(|(_, command, ending)| (command, ending));
            assert_eq!(endings.collect::<Vec<_>>(), CASES);
        }
        assert_eq!(Ending::of(libc::SIGRTMIN()), Ending::Killed);
    }

    #[test]
    fn a_watch_ends_with_a_later_exec_of_that_very_process() {
        let pid = std::process::id();
        let is_watched_after = |successions: &[Succession]| {
            let mut exits = Exits::with(None);
            exits.watch(ProcessHandle::pin(pid).unwrap().pidfd().unwrap(), ());
            successions.iter().for_each(|it| exits.note_succession(*it));
            !exits.watched.is_empty()
        };
        let [earlier, later] = [clock::now(), u64::MAX];
        let exec = |time| Succession { pid, time, cause: Cause::Exec };
        let fork = |time| Succession { pid, time, cause: Cause::Fork };
        assert!(!is_watched_after(&[fork(earlier), exec(earlier), exec(later)]));
        assert!(is_watched_after(&[exec(earlier)]), "that exec started the program");
        assert!(is_watched_after(&[Succession { pid: pid + 1, ..exec(later) }]));
        assert!(is_watched_after(&[fork(later - 1), exec(later)]), "the pid was another's by then");
    }
}
