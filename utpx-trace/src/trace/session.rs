//! One trace: feeds what the probes and the kernel report to the right process, in time order.
//!
//! The probes fire in every process that maps a probed file. Which of those belong to the trace is
//! decided here, from the notices of forks; the others are muted in the kernel at first sight.

use std::iter;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use utpx_common::api::Vendor;

use super::departed::Departed;
use super::family::Family;
use crate::discover::{
    Change, Environment, Gate, Library, Lifecycle, Mapping, Notice, Role, kfd, procfs,
};
use crate::failure;
use crate::output::{Report, SCHEMA, TraceMissed};
use crate::probe::{self, Attacher, Maps, Options, Record, Returns};

/// How often the buffers are read, in milliseconds.
const TICK: u8 = 10;

enum Happening {
    Notice(Notice),
    Record(Record),
}

impl Happening {
    fn time(&self) -> u64 {
        match self {
            Self::Notice(Notice { time, .. }) | Self::Record(Record { time, .. }) => *time,
        }
    }
}

pub struct Session {
    /// Before `attacher`, whose drop may fork, which the gate's thread and descriptor forbid.
    gate: Option<Gate>,
    lifecycle: Lifecycle,
    maps: Maps,
    attacher: Attacher,
    options: Options,
    family: Family,
    /// Read already, but later than something that may not have been.
    backlog: Vec<Happening>,
    started: Instant,
}

impl Session {
    /// Traces `root`, and its descendants unless the probes are for it alone.
    pub fn new(root: u32, options: Options) -> Result<Self> {
        // Perf events take a descriptor for each probe, and the gate one for each waiting open.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let (attacher, maps) = probe::load(options)?;
        let lifecycle = Lifecycle::follow(root)
            .with_context(|| format!("cannot follow pid {root} with perf events"))?;
        let mut family = Family::default();
        family.add(root, procfs::name(root), options.only_pid.is_none().then_some(1));
        let (backlog, started) = (Vec::new(), Instant::now());
        Ok(Self { gate: None, lifecycle, maps, attacher, options, family, backlog, started })
    }

    pub fn hold_loads_at(&mut self, gate: Gate) {
        self.gate = Some(gate);
    }

    /// Returns the time from which the library has been probed.
    pub fn attach(&mut self, library: Library) -> Result<u64> {
        self.attacher.attach(library)
    }

    /// Probes the libraries that a member mapped before it was traced.
    pub fn join(&mut self, pid: u32, mappings: &[Mapping]) -> Result<()> {
        if let Some(member) = self.family.get(pid) {
            // It may exit right after a launch, before its address space can be looked at.
            member.symbols.survey(pid);
        }
        mappings.iter().try_for_each(|mapping| self.mapped(pid, mapping, 0))
    }

    /// Works for one tick, or until `wake` can be read.
    pub fn step(&mut self, wake: BorrowedFd) -> Result<()> {
        match poll(&mut [PollFd::new(wake, PollFlags::POLLIN)], TICK) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let held: Vec<_> = iter::from_fn(|| self.gate.as_ref()?.next_held()).collect();
        // Before they go on: an opener's pid, or its kernel handles, may just have changed meaning.
        self.catch_up()?;
        for (library, hold) in held {
            if let Some(member) = self.family.get(hold.pid()) {
                member.note_loading(hold.pid(), library.vendor);
            }
            // Not every open is a load. If this one is, the failure is met again and reported.
            let _ = self.attach(library);
        }
        Ok(())
    }

    /// Whether every traced process has ended.
    pub fn is_deserted(&self) -> bool {
        self.family.members().next().is_none()
    }

    /// Closes the account of a process that is known to have ended.
    pub fn retire(&mut self, pid: u32) -> Result<()> {
        self.catch_up()?;
        self.remove(pid, true)
    }

    /// `command` starts what was traced. The probes, idle now, come out when their owner is dropped.
    pub fn finish(mut self, command: &str) -> Result<(Report, Attacher)> {
        self.gate = None;
        self.maps.freeze()?;
        let duration_seconds = self.started.elapsed().as_millis() as f64 / 1000.0;
        self.catch_up()?;
        for pid in self.family.members().map(|(pid, _)| pid).collect::<Vec<_>>() {
            self.remove(pid, false)?;
        }
        let strays = self.maps.strays()?;
        let missed = TraceMissed {
            dropped_notices: self.lifecycle.lost(),
            foreign_calls: strays.foreign,
            overflow_calls: strays.overflow,
        };
        let topology = kfd::Topology::read();
        let judge = |process: Departed| process.report(missed, topology.as_ref(), command);
        let processes = self.family.into_departed().into_iter().map(judge).collect();
        Ok((Report { schema: SCHEMA, duration_seconds, missed, processes }, self.attacher))
    }

    /// Applies all that has happened until now.
    fn catch_up(&mut self) -> Result<()> {
        // Gathered first, so that whatever led to them is among what is applied below.
        let callers = self.maps.callers()?;
        let vanished = self.vanished();

        let now = probe::now();
        self.backlog.extend(self.lifecycle.drain().into_iter().map(Happening::Notice));
        self.backlog.extend(self.maps.drain(now).into_iter().map(Happening::Record));
        self.backlog.sort_by_key(Happening::time);
        let later = self.backlog.split_off(self.backlog.partition_point(|it| it.time() <= now));
        for happening in std::mem::replace(&mut self.backlog, later) {
            match happening {
                Happening::Notice(notice) => self.apply(notice)?,
                Happening::Record(Record { pid, event, .. }) => {
                    if let Some(member) = self.family.get(pid) {
                        member.apply(pid, now, event);
                    }
                }
            }
        }

        vanished.into_iter().try_for_each(|pid| self.remove(pid, true))?;
        callers.into_iter().try_for_each(|pid| self.vet(pid))
    }

    /// The members that have ended, among those whose end no notice is sure to tell.
    fn vanished(&self) -> Vec<u32> {
        let notices_are_whole = self.lifecycle.lost() == 0;
        let members = self.family.members().filter(|_| self.options.only_pid.is_none());
        let unsure = members.filter(|(_, member)| member.threads.is_none() || !notices_are_whole);
        unsure.map(|(pid, _)| pid).filter(|&pid| !procfs::is_running(pid)).collect()
    }

    /// Deals with a caller that no fork announced: a stranger, or a descendant that perf lost when
    /// it ran a set-user-ID program.
    fn vet(&mut self, pid: u32) -> Result<()> {
        if self.family.get(pid).is_some() {
            Ok(())
        } else if !procfs::is_running(pid) {
            self.maps.harvest(pid).map(drop)
        } else if self.maps.is_recording(pid)? && self.family.is_ancestor_of(pid) {
            let member = self.family.add(pid, procfs::name(pid), None);
            (member.missed.late_attach, member.environment) = (true, Environment::of(pid));
            Ok(())
        } else {
            self.maps.ignore(pid)
        }
    }

    fn apply(&mut self, Notice { pid, time, change }: Notice) -> Result<()> {
        if let Change::Forked { parent } = change {
            if self.options.only_pid.is_none() {
                // The pid's last owner, if it was a member, ended unannounced.
                self.remove(pid, true)?;
                self.family.fork(pid, parent, time);
            }
            return Ok(());
        }
        let Some(member) = self.family.get(pid) else { return Ok(()) };
        match (change, &mut member.threads) {
            (Change::ThreadEnded, Some(1)) => self.remove(pid, true)?,
            (Change::ThreadEnded, Some(threads)) => *threads -= 1,
            (Change::ThreadStarted, Some(threads)) => *threads += 1,
            (Change::Renamed { name }, _) => member.name = name,
            (Change::Executed { name }, _) => {
                (member.name, member.has_agent, member.blind_until) = (name, false, 0);
                member.environment = None;
                member.model.exec(self.maps.launches(pid)?);
                if member.model.has_seen_kernels() {
                    self.maps.renew_handles(pid)?;
                    member.renewed = probe::now();
                }
            }
            (Change::Mapped(mapping), _) => {
                if let Err(error) = self.mapped(pid, &mapping, time) {
                    failure::note(&format!("{error:#}"));
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn mapped(&mut self, pid: u32, mapping: &Mapping, time: u64) -> Result<()> {
        let Some(member) = self.family.get(pid) else { return Ok(()) };
        let Role::Gpu(vendor) = mapping.role else {
            member.has_agent = true;
            return Ok(());
        };
        member.vendors.insert(vendor);
        member.note_loading(pid, vendor);
        let probed = self.probe_mapping(pid, mapping, vendor);
        let Some(member) = self.family.get(pid) else { return Ok(()) };
        member.note_probing(time, member.renewed.max(*probed.as_ref().unwrap_or(&u64::MAX)));
        probed.map(drop).with_context(|| format!("cannot probe {}", mapping.path.display()))
    }

    /// Returns the time from which the mapped file has been probed.
    fn probe_mapping(&mut self, pid: u32, mapping: &Mapping, vendor: Vendor) -> Result<u64> {
        if let Ok(library) =
            Library::open(&procfs::mapped_file(pid, &(mapping.start..mapping.end)), vendor)
            && library.id.inode == mapping.inode
        {
            return self.attach(library);
        }
        // The mapping is gone, perhaps with its process.
        match self.attacher.since(mapping.inode) {
            Some(since) => Ok(since),
            None => self.attach(Library::open(&mapping.path, vendor)?),
        }
    }

    fn remove(&mut self, pid: u32, exited: bool) -> Result<()> {
        if self.family.get(pid).is_some() {
            let counters = self.maps.harvest(pid)?;
            self.family.remove(pid, counters, exited, self.options.returns == Returns::None);
        }
        Ok(())
    }
}
