//! Holds each start of a remembered program that may get the agent, until the judge has decided.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use utpx_collect::files;
use utpx_inject::{Settings, Start, Starts};
use utpx_linux::cgroup::Cgroup;
use utpx_linux::located::{FileKey, Located};
use utpx_linux::process::{Pidfd, ProcessHandle};
use utpx_linux::procfs;
use utpx_linux::procfs::Variables;

use super::judge::{Judge, Moment, Warrant};
use super::program::{Candidate, Program};

/// When this many files have been watched, which of them are is forgotten.
const MAX_KNOWN: usize = 1 << 16;

pub struct Doorman {
    starts: Arc<Starts>,
    judge: Arc<Judge>,
    watched: HashSet<FileKey>,
}

impl Doorman {
    /// Only processes in `cgroup` are the daemon's business.
    pub fn new(judge: &Arc<Judge>, cgroup: Option<Cgroup>) -> Result<Self> {
        let (deciding, concluding) = (judge.clone(), judge.clone());
        let decide = move |start: &Start| {
            let is_ours =
                cgroup.as_ref().is_none_or(|cgroup| cgroup.holds(start.pid) == Some(true));
            is_ours.then(|| decide(&deciding, start)).flatten()
        };
        let starts =
            Starts::watch(crate::agent::image, decide, move |(warrant, process), outcome| {
                concluding.conclude(warrant, Some(process), outcome.map(drop));
            });
        let starts = starts.context(
            "cannot hold programs' starts, which needs CAP_SYS_ADMIN and the agent's file",
        )?;
        Ok(Self { starts: Arc::new(starts), judge: judge.clone(), watched: HashSet::new() })
    }

    /// Watches the remembered programs at the paths that they had. Those may be on filesystems
    /// that do not answer, so another thread does it.
    pub fn watch_remembered(&self) -> Option<JoinHandle<()>> {
        let books = self.judge.books();
        let wanted = books
            .memory
            .records()
            .filter(|it| it.crash.is_none() && books.policy.may_inject(&it.program));
        let paths: HashSet<_> =
            wanted.map(|record| PathBuf::from(&record.program.executable)).collect();
        let starts = Arc::downgrade(&self.starts);
        let watch = move || {
            for path in paths {
                // In a container of its own, the daemon finds the host's files through the first process.
                let on_host = procfs::path(1, "root").join(path.strip_prefix("/").unwrap_or(&path));
                let Some(starts) = starts.upgrade() else { return };
                // One that is gone, or was in a container, is watched once it is seen again.
                let _ = (starts.add(&path), starts.add(&on_host));
            }
        };
        thread::Builder::new().spawn(watch).ok()
    }

    /// Watches the file of a program that has been seen running.
    pub fn watch(&mut self, program: &Program, file: &Arc<Located>) {
        if self.watched.len() == MAX_KNOWN {
            self.watched.clear();
        }
        if !program.is_recognisable()
            || !self.judge.books().policy.may_inject(program)
            || !self.watched.insert(file.key)
        {
            return;
        }
        let (starts, judge) = (self.starts.clone(), self.judge.clone());
        let (file, name) = (file.clone(), program.executable.clone());
        let _ = thread::Builder::new().spawn(move || {
            if let Err(error) = starts.add(&file.path()) {
                judge.log.note(&format!(
                    "cannot watch the starts of {name} ({error}), so it is injected only once it \
                     runs"
                ));
            }
        });
    }
}

fn decide(judge: &Judge, start: &Start) -> Option<(Settings, (Warrant, Pidfd))> {
    let arguments: Vec<_> = start.arguments.iter().map(|word| word.as_bytes()).collect();
    let entries = start.environment.iter().flat_map(|entry| [entry.as_bytes(), b"\0"]);
    let variables = Variables(entries.collect::<Vec<_>>().concat());
    // Whoever preloads it has chosen its settings too.
    if start.preloads_agent() {
        return None;
    }
    let (link, build_id) =
        (procfs::descriptor_path(&start.executable), files::build_id(&start.executable)?);
    let candidate = Candidate::read(start.pid, &link, build_id, &arguments, &variables)?;
    let target = ProcessHandle::pin(start.pid)?;
    let process = target.pidfd()?;
    let assessment = judge.recalled(&candidate)?;
    judge.note_start(target);
    let (settings, warrant) = judge.decide(&candidate, &assessment, Moment::Start)?;
    Some((settings, (warrant, process)))
}
