//! One trace: feeds what the probes and the kernel report to the journal, in time order.
//!
//! The probes fire in every process that maps a probed file. [`membership`] decides which of those
//! belong to the trace, and [`loading`] which files are probed. [`ordering`] puts what happens in
//! order, and [`posting`] tells the journal.

mod family;
mod loading;
mod member;
mod membership;
mod ordering;
mod posting;
mod stacks;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use family::Family;
pub use membership::{Cause, Succession};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ordering::Happening;
use utpx_linux::cgroup::Cgroup;
use utpx_linux::lifecycle::Lifecycle;
use utpx_linux::{clock, procfs};
use utpx_model::journal::{Journal, Listener};
use utpx_model::recorded::{Entry, Scope, TraceHeader, TraceMissed};
use utpx_model::text::Raw;

use crate::discover::{Catalog, Gate, kfd};
use crate::files::Reader;
use crate::probe::{self, Attacher, EventRing, Maps, Options, Probed, Returns};

/// How often the buffers are read.
pub const TICK: Duration = Duration::from_millis(10);
/// How often the session looks for what no notice tells.
const SWEEP: Duration = Duration::from_secs(1);
const MAX_NOTES: usize = 1000;

/// Which processes a trace is of.
pub enum Reach {
    /// A process that has yet to start `command`, and its descendants.
    Family {
        root: u32,
        command: Vec<Raw>,
    },
    One(u32),
    /// Probes come out of a library that no process has used for `keep`.
    Machine {
        cgroup: Option<Cgroup>,
        keep: Duration,
        /// Whether a process counts as a new one after each exec. If so, the session also keeps
        /// each [`Succession`] until it is taken.
        by_program: bool,
    },
}

pub struct Session<L> {
    pub journal: Journal<L>,
    gate: Option<Gate>,
    lifecycle: Lifecycle,
    maps: Maps,
    ring: EventRing,
    attacher: Attacher,
    reader: Reader,
    catalog: Catalog,
    options: Options,
    reach: Reach,
    family: Family,
    /// The installed libraries, which stay probed.
    foreseen: Vec<Probed>,
    /// Read already, but later than something that may not have been.
    backlog: Vec<Happening>,
    /// When each pid was last given out, as far as the notices that are being applied tell.
    last_forks: HashMap<u32, u64>,
    /// Pids whose counts were taken after they had been given out again.
    mingled: HashSet<u32>,
    successions: Vec<Succession>,
    /// Whether the last drain left events behind.
    is_behind: bool,
    /// Whether it found none, and no notice either.
    is_quiet: bool,
    /// On `CLOCK_MONOTONIC`: when the trace began, and up to when it has been applied.
    began: u64,
    now: u64,
    /// What the journal was last told of the time and of the losses.
    reached: (u64, TraceMissed),
    swept: Instant,
    lost_at_sweep: u64,
    /// When the one traced process was first seen without its first thread.
    leaderless_since: Option<Instant>,
    notes: Vec<String>,
    noted: HashSet<String>,
}

/// The kernel confines probes to a process by its first thread, which may have ended.
pub fn can_probe_alone(pid: u32) -> bool {
    procfs::live_thread(pid) == pid
}

impl<L: Listener> Session<L> {
    pub fn new(reach: Reach, options: Options, listener: L) -> Result<Self> {
        // Perf events take a descriptor for each probe, and the gate one for each waiting open.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let (root, scope, options) = match &reach {
            Reach::Family { root, command } => {
                (Some(*root), Scope::Command(command.clone()), options)
            }
            &Reach::One(pid) => {
                let only_pid = Some(pid).filter(|&pid| can_probe_alone(pid));
                let options = Options { only_pid, wanted_pid: Some(pid), ..options };
                (Some(pid), Scope::Process(pid), options)
            }
            Reach::Machine { cgroup: None, .. } => (None, Scope::Machine, options),
            Reach::Machine { cgroup: Some(Cgroup { id, path }), .. } => {
                let scope = Scope::Cgroup(Raw::new(path.as_os_str().as_encoded_bytes()));
                (None, scope, Options { cgroup: Some(*id), ..options })
            }
        };
        let (attacher, maps, ring) = probe::load(options)?;
        let (began, since_epoch) =
            (clock::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        // A running process has threads that no single event would follow.
        let followed = root.filter(|_| options.wanted_pid.is_none());
        let lifecycle = Lifecycle::follow(followed).map_err(|error| {
            anyhow!("cannot follow processes with perf events: {error}; see `utpx-trace doctor`")
        })?;
        let header = TraceHeader {
            unix_nanoseconds: since_epoch.as_nanos() as u64,
            scope,
            topology: kfd::topology(),
            has_returns: options.returns != Returns::None,
            stacks: options.stacks,
        };
        let mut family = Family::default();
        if let Some(root) = root {
            family.add(
                root,
                procfs::name(root),
                matches!(reach, Reach::Family { .. }).then_some(1),
                0,
            );
        }
        Ok(Self {
            journal: Journal::begin(header, listener),
            gate: None,
            lifecycle,
            maps,
            ring,
            attacher,
            reader: Reader::default(),
            catalog: Catalog::default(),
            options,
            reach,
            family,
            foreseen: Vec::new(),
            backlog: Vec::new(),
            last_forks: HashMap::new(),
            mingled: HashSet::new(),
            successions: Vec::new(),
            is_behind: false,
            is_quiet: false,
            began,
            now: began,
            reached: Default::default(),
            swept: Instant::now(),
            lost_at_sweep: 0,
            leaderless_since: None,
            notes: Vec::new(),
            noted: HashSet::new(),
        })
    }

    /// Once `interrupt` can be read, no user's file keeps the session waiting for long.
    pub fn hurry_on(&mut self, interrupt: BorrowedFd) -> Result<()> {
        self.reader.hurry_on(interrupt.try_clone_to_owned()?);
        Ok(())
    }

    /// Waits for `tick`, or until `wake` can be read, and then applies what has happened. If nothing
    /// had happened the last time, it waits for `doze` instead, or until a process starts or ends.
    pub fn step(&mut self, wake: BorrowedFd, tick: Duration, doze: Duration) -> Result<()> {
        let is_dozing = self.is_quiet && doze > tick;
        let notices = self.lifecycle.fds().filter(|_| is_dozing);
        let wakes = [wake].into_iter().chain(self.attacher.writes()).chain(notices);
        let wakes = wakes.chain(self.gate.as_ref().map(AsFd::as_fd));
        let mut wakes: Vec<_> = wakes.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let tick = if is_dozing { doze } else { tick };
        let tick = if self.is_behind { PollTimeout::ZERO } else { tick.try_into()? };
        match poll(&mut wakes, tick) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let held = self.take_held();
        self.mind_writes();
        self.mind_first_thread();
        self.advance(clock::now())?;
        if !held.is_empty() {
            // Before they go on: an opener's pid, or its kernel handles, may just have changed meaning.
            self.catch_up()?;
            self.admit(held);
        }
        if self.swept.elapsed() >= SWEEP && !self.is_behind {
            self.sweep()?;
            self.reader.rest();
            self.swept = Instant::now();
        }
        Ok(())
    }

    /// Each caller's launches so far, by pid.
    pub fn launches(&self) -> Result<BTreeMap<u32, u64>> {
        self.maps.all_launches()
    }

    pub fn reader(&mut self) -> &mut Reader {
        &mut self.reader
    }

    /// What the user has yet to be told. Nothing is told twice.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    /// Those since the last call, in the order of their times.
    pub fn take_successions(&mut self) -> Vec<Succession> {
        std::mem::take(&mut self.successions)
    }

    /// Whether every traced process has ended.
    pub fn is_deserted(&self) -> bool {
        self.family.pids().is_empty()
    }

    /// Closes the account of a process that is known to have ended.
    pub fn retire(&mut self, pid: u32) -> Result<()> {
        self.catch_up()?;
        self.remove(pid, true)
    }

    /// Ends the journal. The probes, idle now, come out when the session is dropped.
    pub fn finish(&mut self, is_interrupted: bool) -> Result<()> {
        self.gate = None;
        self.maps.freeze()?;
        if is_interrupted {
            self.reader.hurry();
        }
        self.catch_up()?;
        self.sweep()?;
        self.reach_now(true)?;
        self.family.pids().into_iter().try_for_each(|pid| self.remove(pid, false))?;
        self.journal.append(Entry::End);
        Ok(())
    }

    fn note(&mut self, note: String) {
        if self.noted.len() < MAX_NOTES && self.noted.insert(note.clone()) {
            self.notes.push(note);
        }
    }
}
