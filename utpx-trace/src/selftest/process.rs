//! Starts a worker, and reads what it prints, under a deadline.
//!
//! Its output goes to a memfd and not to a pipe, and it is never waited for without a limit. So a
//! worker that is stuck in the kernel's driver blocks neither this process nor whoever reads the report.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{mem, thread};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::Signal;
use utpx_common::settings;
use utpx_inject::Settings;

use super::protocol::{Event, Request, Stats, Task, WORKER_VERB};
use super::setup::{Setup, Vendor};
use crate::agent;

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How long a killed worker gets to release the GPU.
pub const TIME_TO_DIE: Duration = Duration::from_millis(500);
const READ_LEN: usize = 16 << 10;
/// The last lines of each step are kept.
const MAX_MESSAGES: usize = 12;

/// Why no further event came.
pub enum End {
    Exited(ExitStatus),
    TimedOut,
}

/// Killed on drop.
pub struct Worker {
    child: Child,
    output: File,
    offset: u64,
    unread: Vec<u8>,
    messages: Vec<Vec<u8>>,
    stats: Option<Stats>,
}

impl Worker {
    pub fn start(agent: &Path, vendor: Vendor, setup: Setup, task: Task) -> Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0(env!("CARGO_BIN_NAME")).arg(WORKER_VERB);
        for name in setting_variables() {
            command.env_remove(name);
        }
        command.env_remove(settings::ROOT_PID).env("UTPX_INJECT", "0");
        let variables = setup.variables();
        let has_agent = variables.is_some();
        if let Some(variables) = variables {
            agent::preload(&mut command, agent)?;
            command.envs(variables).env(settings::STATS_FILE, "/proc/self/fd/2");
        } else {
            agent::preload_none(&mut command);
        }

        let memfd = || memfd_create(c"utpx-selftest", MFdFlags::MFD_CLOEXEC).map(File::from);
        let (mut input, output) = (memfd()?, memfd()?);
        let request = Request { parent: std::process::id(), vendor, has_agent, task };
        input.write_all(&serde_json::to_vec(&request)?)?;
        input.rewind()?;
        // The agent opens the file again for its statistics, which must not be overwritten.
        fcntl(&output, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
        command.stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?);
        let child = command.spawn().context("cannot start a process for the self-test")?;
        Ok(Self { child, output, offset: 0, unread: Vec::new(), messages: Vec::new(), stats: None })
    }

    pub fn next_event(&mut self, deadline: Instant) -> Result<Event, End> {
        loop {
            // Asked first, so that all that it printed before its end is read below.
            let status = self.status();
            let has_more = self.read();
            if let Some(event) = self.parse() {
                return Ok(event);
            }
            match status {
                Some(status) if !has_more => {
                    let unfinished = mem::take(&mut self.unread);
                    self.keep(&unfinished);
                    return Err(End::Exited(status));
                }
                _ if Instant::now() >= deadline => return Err(End::TimedOut),
                _ if has_more => {}
                _ => thread::sleep(POLL_INTERVAL),
            }
        }
    }

    /// What else it has printed since the last call.
    pub fn take_messages(&mut self) -> Vec<Vec<u8>> {
        mem::take(&mut self.messages)
    }

    /// There are none until it has exited.
    pub fn stats(&self) -> Option<&Stats> {
        self.stats.as_ref()
    }

    /// With SIGCHLD ignored, the kernel reaps the worker and its status is lost.
    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap_or(Some(ExitStatus::default()))
    }

    fn read(&mut self) -> bool {
        let mut bytes = [0; READ_LEN];
        let len = self.output.read_at(&mut bytes, self.offset).unwrap_or(0);
        self.offset += len as u64;
        self.unread.extend_from_slice(&bytes[..len]);
        len > 0
    }

    /// Takes whole lines, up to the first event.
    fn parse(&mut self) -> Option<Event> {
        while let Some(end) = self.unread.iter().position(|byte| *byte == b'\n') {
            let line: Vec<_> = self.unread.drain(..=end).collect();
            if let Ok(event) = serde_json::from_slice(&line) {
                return Some(event);
            }
            match serde_json::from_slice(&line) {
                Ok(stats) => self.stats = Some(stats),
                Err(_) => self.keep(&line),
            }
        }
        None
    }

    fn keep(&mut self, line: &[u8]) {
        // Without its pid, the agent's message is the same in each worker.
        let prefix = format!("utpx[{}]", self.child.id());
        let line = line.trim_ascii();
        match line.strip_prefix(prefix.as_bytes()) {
            Some(rest) => self.messages.push([b"utpx", rest].concat()),
            None if line.is_empty() => {}
            None => self.messages.push(line.into()),
        }
        if self.messages.len() > MAX_MESSAGES {
            self.messages.remove(0);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.status().is_none() {
            let _ = self.child.kill();
        }
        let deadline = Instant::now() + TIME_TO_DIE;
        while self.status().is_none() && Instant::now() < deadline {
            thread::sleep(POLL_INTERVAL);
        }
    }
}

/// The variables of the agent's settings, none of which a worker inherits.
pub fn setting_variables() -> Vec<&'static str> {
    Settings::default().variables().into_iter().map(|(name, _)| name).collect()
}

pub fn describe(status: ExitStatus) -> String {
    match status.signal().map(Signal::try_from) {
        Some(Ok(signal)) => format!("the process died of {signal}"),
        _ => format!("the process ended with {status}"),
    }
}
