//! The reasons to refuse a process that show before it is touched.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;

use utpx_linux::process::ProcessHandle;
use utpx_linux::procfs;
pub use utpx_linux::procfs::{is_alive, stat, state, status, tasks};

use crate::error::{Error, RESTART, Result, forbidden, refused};
use crate::memory::words;

/// The threads that have not ended; at least one.
pub fn threads(target: &ProcessHandle) -> Result<Vec<u32>> {
    let alive: Vec<_> = tasks(target.pid).into_iter().filter(|tid| is_alive(*tid)).collect();
    if alive.is_empty() || !target.has_pid() { Err(Error::Gone) } else { Ok(alive) }
}

/// What the kernel told the program as it started.
#[derive(Clone, PartialEq, Eq)]
pub struct AuxVector(HashMap<u64, u64>);

impl AuxVector {
    pub fn read(tid: u32) -> Result<Self> {
        match fs::read(procfs::path(tid, "auxv")) {
            Ok(bytes) => {
                Ok(Self(words(&bytes).chunks_exact(2).map(|pair| (pair[0], pair[1])).collect()))
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(forbidden()),
            Err(_) => Err(Error::Gone),
        }
    }

    pub fn get(&self, key: u64) -> u64 {
        self.0.get(&key).copied().unwrap_or(0)
    }

    /// The kernel fills it in at the end of an `exec`.
    pub fn is_blank(&self) -> bool {
        self.0.keys().eq([&libc::AT_NULL])
    }

    pub fn check(&self) -> Result<()> {
        if self.0.is_empty() || self.is_blank() {
            return Err(refused!("it runs no program yet, or is a kernel thread; check the pid"));
        }
        if self.get(libc::AT_PHENT) != size_of::<libc::Elf64_Phdr>() as u64 {
            return Err(refused!("it is not a 64-bit program, as the agent is; leave it as it is"));
        }
        if self.get(libc::AT_SECURE) != 0 { Err(privileged()) } else { Ok(()) }
    }
}

pub fn privileged() -> Error {
    refused!(
        "it is setuid or setgid, or has file capabilities; run a copy of the program that is not"
    )
}

/// Refuses a thread that something else is in control of.
pub fn check_free(tid: u32) -> Result<()> {
    if let Some(tracer) = status(tid, "TracerPid").filter(|tracer| tracer != "0") {
        return Err(refused!(
            "a debugger or another injection (pid {tracer}) is attached to it; detach that first"
        ));
    }
    if status(tid, "x86_Thread_features").is_some_and(|features| features.contains("shstk")) {
        return Err(refused!(
            "it has a shadow stack, which forbids the injector's calls; {RESTART}"
        ));
    }
    if state(tid) == Some('T') { Err(stopped()) } else { Ok(()) }
}

/// The loader would fail the program's own libraries for want of room.
pub fn check_limits(pid: u32) -> Result<()> {
    const LEAST: [(&str, u64); 2] = [("Max open files", 32), ("Max address space", 1 << 30)];
    let limits = fs::read_to_string(procfs::path(pid, "limits")).unwrap_or_default();
    let soft = |name| {
        limits
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
    };
    match LEAST
        .into_iter()
        .find(|(name, least)| soft(*name).is_some_and(|limit: u64| limit < *least))
    {
        Some((name, least)) => {
            Err(refused!("its limit `{name}` is under {least}; raise it with ulimit"))
        }
        None => Ok(()),
    }
}

pub fn stopped() -> Error {
    refused!("it is stopped; continue it first")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Settings, into_running};

    #[test]
    fn a_later_process_with_the_same_pid_is_not_the_target() {
        let now = ProcessHandle::pin(std::process::id()).unwrap();
        assert!(now.has_pid());
        let earlier = ProcessHandle { start_time: now.start_time - 1, ..now };
        assert_eq!(
            into_running(&earlier, || Err(String::new()), &Settings::default()),
            Err(Error::Gone)
        );
    }
}
