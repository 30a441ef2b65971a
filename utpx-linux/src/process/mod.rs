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
        const START_TIME: usize = 22;
        Some(Self { pid, start_time: procfs::stat(pid, START_TIME)?.parse().ok()? })
    }

    /// Whether the pid is still this process's. It is, until the process is reaped.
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
