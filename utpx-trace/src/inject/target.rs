//! A process, told apart from later ones with its pid by the time at which it started, and the
//! reasons to refuse one that show before it is touched.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;

use super::error::{Error, RESTART, Result, refused};
use super::memory::words;
use crate::discover::procfs;
pub use crate::discover::procfs::{status, tasks};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub pid: u32,
    /// In clock ticks since boot, as in `/proc/PID/stat`.
    pub start_time: u64,
}

impl Target {
    /// The process that has this pid now.
    pub fn pin(pid: u32) -> Option<Self> {
        const START_TIME: usize = 22;
        Some(Self { pid, start_time: stat(pid, START_TIME)?.parse().ok()? })
    }

    /// Whether the pid is still this process's. It is, until the process is reaped.
    pub fn has_pid(&self) -> bool {
        Self::pin(self.pid) == Some(*self)
    }

    pub(super) fn has_thread(&self, tid: u32) -> bool {
        procfs::path(self.pid, &format!("task/{tid}")).exists() && self.has_pid()
    }

    /// Those that have not ended; at least one.
    pub(super) fn threads(&self) -> Result<Vec<u32>> {
        let alive: Vec<_> = tasks(self.pid).into_iter().filter(|tid| is_alive(*tid)).collect();
        if alive.is_empty() || !self.has_pid() { Err(Error::Gone) } else { Ok(alive) }
    }
}

/// The letter that `ps` shows.
pub fn state(tid: u32) -> Option<char> {
    status(tid, "State")?.chars().next()
}

pub fn is_alive(tid: u32) -> bool {
    state(tid).is_some_and(|state| !matches!(state, 'Z' | 'X'))
}

/// A field after the name, by its number in proc(5).
pub fn stat(tid: u32, number: usize) -> Option<String> {
    let line = fs::read(procfs::path(tid, &format!("task/{tid}/stat"))).ok()?;
    let fields = str::from_utf8(line.rsplit(|byte| *byte == b')').next()?).ok()?;
    fields.split_whitespace().nth(number - 3).map(str::to_owned)
}

/// What the kernel told the program as it started.
#[derive(Clone, PartialEq, Eq)]
pub struct Auxiliary(HashMap<u64, u64>);

impl Auxiliary {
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

pub fn forbidden() -> Error {
    refused!("tracing it is not permitted; use sudo, or {RESTART}")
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
    use crate::inject::{Settings, into_running};

    #[test]
    fn a_later_process_with_the_same_pid_is_not_the_target() {
        let now = Target::pin(std::process::id()).unwrap();
        assert!(now.has_pid());
        let earlier = Target { start_time: now.start_time - 1, ..now };
        assert_eq!(into_running(&earlier, &Settings::default()), Err(Error::Gone));
    }
}
