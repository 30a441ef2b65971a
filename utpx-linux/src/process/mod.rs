//! A reference to a process that is safe against pid reuse.

mod pidfd;

pub use pidfd::Pidfd;

use crate::procfs;

/// One process. Its start time distinguishes it from later processes with the same pid. The handle
/// holds no descriptor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProcessHandle {
    pub pid: u32,
    /// In clock ticks since boot, as in `/proc/PID/stat`.
    pub start_time: u64,
}

impl ProcessHandle {
    /// The process that has this pid now.
    pub fn pin(pid: u32) -> Option<Self> {
        Some(Self { pid, start_time: procfs::task_stat(pid)?.starttime })
    }

    /// Whether the process still owns its pid, which it does until it is reaped.
    pub fn has_pid(&self) -> bool {
        Self::pin(self.pid) == Some(*self)
    }

    /// Whether any of its threads is running.
    pub fn is_running(&self) -> bool {
        procfs::is_running(self.pid) && self.has_pid()
    }

    pub fn has_thread(&self, tid: u32) -> bool {
        procfs::path(self.pid, &format!("task/{tid}")).exists() && self.has_pid()
    }

    /// A descriptor to wait for its exit on. `None` once it has been reaped.
    pub fn pidfd(&self) -> Option<Pidfd> {
        Pidfd::open(self.pid).filter(|_| self.has_pid())
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_handle_does_not_match_a_later_process_with_the_same_pid() {
        let current = ProcessHandle::pin(std::process::id()).unwrap();
        assert!(current.is_running() && current.has_thread(current.pid));
        let earlier = ProcessHandle { start_time: current.start_time - 1, ..current };
        assert!(!earlier.is_running() && !earlier.has_thread(current.pid));
        assert!(earlier.pidfd().is_none());
    }

    #[test]
    fn a_zombie_is_not_running_but_owns_its_pid_until_it_is_reaped() {
        let mut cat = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let process = ProcessHandle::pin(cat.id()).unwrap();
        let pidfd = process.pidfd().unwrap();
        drop(cat.stdin.take());
        while process.is_running() {
            std::thread::yield_now();
        }
        assert!(process.has_pid() && !pidfd.is_reaped());
        cat.wait().unwrap();
        assert!(!process.has_pid() && pidfd.is_reaped());
    }
}
