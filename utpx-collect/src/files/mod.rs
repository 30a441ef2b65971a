//! Reads the libraries and programs that traced processes map.
//!
//! They belong to users, and may be vast, malformed, cut short while they are read, or on a
//! filesystem that never answers. So they are opened and parsed by another process, which has given
//! up root and has limits on its memory and its time. The tracer holds only [`Located`] handles.

mod build_id;
mod elf;
mod exports;
mod names;
mod unwind_table;
mod vendor;
mod words;
mod worker;

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
pub use build_id::build_id;
pub use exports::{Instruction, Site};
pub use names::Name;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use unwind_table::{Base, Rule};
use utpx_common::api::Vendor;
use utpx_linux::channel::Channel;
use utpx_linux::located::{FileKey, Located};
use utpx_model::recorded::VendorName;
use utpx_model::text::Raw;
pub use worker::serve;

/// The command's hidden verb, which becomes the worker.
pub const WORKER_VERB: &str = "read-files";

/// For one question. The trace waits meanwhile.
const TIME_LIMIT: Duration = Duration::from_secs(3);
/// For all the questions that follow an interrupt.
const HURRIED_LIMIT: Duration = Duration::from_millis(400);
/// A worker that is not needed for this long is ended, which frees its memory and its files.
const IDLE_LIMIT: Duration = Duration::from_secs(10);
const MAX_FAILURES: usize = 4096;

/// Offsets are from the start of the file.
#[derive(Serialize, Deserialize)]
enum Question {
    /// With the one that its name suggests.
    Vendor(Option<VendorName>),
    Sites(VendorName),
    Rule(u64),
    Names(u64),
    Variable(u64),
    BuildId,
    /// It comes with two files.
    SharesPages,
}

#[derive(Default)]
pub struct Reader {
    worker: Option<Worker>,
    pid: Arc<AtomicU32>,
    /// Files that cost a worker its life, and how. None gets a second.
    failures: HashMap<FileKey, &'static str>,
    /// Becomes readable when the user wants the trace to end.
    interrupt: Option<OwnedFd>,
    last_moment: Option<Instant>,
}

struct Worker {
    child: Option<Child>,
    channel: Channel,
    last_used: Instant,
}

impl Reader {
    pub fn hurry_on(&mut self, interrupt: OwnedFd) {
        self.interrupt = Some(interrupt);
    }

    pub fn hurry(&mut self) {
        self.last_moment.get_or_insert(Instant::now() + HURRIED_LIMIT);
    }

    /// Holds the worker's pid, or zero.
    pub fn pid(&self) -> Arc<AtomicU32> {
        self.pid.clone()
    }

    pub fn rest(&mut self) {
        self.worker.take_if(|worker| worker.last_used.elapsed() > IDLE_LIMIT);
    }

    /// Whose GPU library the file is. `named` is the vendor that its name suggests.
    pub fn vendor(&mut self, file: &Located, named: Option<Vendor>) -> Result<Option<Vendor>> {
        let found: Option<VendorName> =
            self.ask(&[file], &Question::Vendor(named.map(VendorName)))?;
        Ok(found.map(|vendor| vendor.0))
    }

    /// One site for each function of the table that a GPU library exports.
    pub fn sites(&mut self, file: &Located, vendor: Vendor) -> Result<Vec<Site>> {
        self.ask(&[file], &Question::Sites(VendorName(vendor)))
    }

    /// How to leave the frame of the code at `offset`, if the file says.
    pub fn rule(&mut self, file: &Located, offset: u64) -> Option<Rule> {
        self.ask(&[file], &Question::Rule(offset)).ok()?
    }

    /// The function at `offset`, after any that are inlined there.
    pub fn names(&mut self, file: &Located, offset: u64) -> Vec<Name> {
        self.ask(&[file], &Question::Names(offset)).unwrap_or_default()
    }

    /// The symbol that starts at `offset`.
    pub fn variable(&mut self, file: &Located, offset: u64) -> Option<Raw> {
        self.ask(&[file], &Question::Variable(offset)).ok()?
    }

    pub fn build_id(&mut self, file: &Located) -> Option<String> {
        self.ask(&[file], &Question::BuildId).ok()?
    }

    /// Whether they are one file. Each overlay mount gives its layers' files an identity of its
    /// own, while a probe goes into the layer's.
    pub fn is_same(&mut self, a: &Located, b: &Located) -> bool {
        a.key.id == b.key.id
            || (a.key.version == b.key.version
                && self.ask(&[a, b], &Question::SharesPages).unwrap_or(false))
    }

    fn ask<T: DeserializeOwned>(&mut self, files: &[&Located], question: &Question) -> Result<T> {
        let key = files[0].key;
        if let Some(why) = self.failures.get(&key) {
            bail!("{why}");
        }
        let worker = match self.worker.take() {
            _ if self.last_moment.is_some_and(|moment| moment <= Instant::now()) => {
                bail!("the trace was interrupted")
            }
            Some(worker) => worker,
            None => self.start().context("cannot start a process to read it")?,
        };
        let fds: Vec<_> = files.iter().map(|file| file.as_fd()).collect();
        let why = match worker.channel.send(&(key, question), &fds) {
            Ok(()) if !self.await_answer(&worker.channel) => "reading it took too long",
            _ => match worker.channel.receive::<Result<T, String>>() {
                Ok(Some((answer, _))) => {
                    self.worker.insert(worker).last_used = Instant::now();
                    return answer.map_err(|why| anyhow!(why));
                }
                _ => "it is malformed, too large, or changed while it was read",
            },
        };
        if self.failures.len() == MAX_FAILURES {
            self.failures.clear();
        }
        self.failures.insert(key, why);
        bail!("{why}")
    }

    fn start(&self) -> Result<Worker> {
        let (channel, workers_end) = Channel::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("utpx-trace").arg(WORKER_VERB).current_dir("/").process_group(0);
        let child =
            command.stdin(workers_end).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        self.pid.store(child.id(), Ordering::SeqCst);
        Ok(Worker { child: Some(child), channel, last_used: Instant::now() })
    }

    fn await_answer(&mut self, channel: &Channel) -> bool {
        let limit = Instant::now() + TIME_LIMIT;
        loop {
            let left = self.last_moment.map_or(limit, |moment| moment.min(limit)) - Instant::now();
            let interrupt = self.interrupt.as_ref().filter(|_| self.last_moment.is_none());
            let fds = [channel.as_fd()].into_iter().chain(interrupt.map(AsFd::as_fd));
            let mut fds: Vec<_> = fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            match poll(&mut fds, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX)) {
                Ok(0) => return false,
                Ok(_) if fds[0].any() == Some(true) => return true,
                Ok(_) => self.hurry(),
                Err(_) => {}
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            // One that is stuck in a filesystem may never end.
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
    }
}
