//! The tracer's side of the probes' maps.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, HashMap, Map, MapData, MapError, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use utpx_common::api::SYMBOLS;
use utpx_common::event::{Config, Count, Kernel, Key, Pending, Process, Spec, Strays};
use utpx_linux::procfs::own_pid_namespace;
use utpx_model::recorded::{Counters, Function, Outcome, Tally};

use super::plain::Plain;
use super::{Options, Record, batch, decode, plan};

/// The most that one drain takes, so that the tracer stays responsive in a flood.
const MAX_DRAINED: usize = 8192;

type Keyed<V> = HashMap<MapData, Plain<Key>, Plain<V>>;

pub struct Maps {
    options: Options,
    config: Array<MapData, Plain<Config>>,
    strays: Array<MapData, Plain<Strays>>,
    processes: HashMap<MapData, u32, Plain<Process>>,
    counts: Keyed<Count>,
    kernels: Keyed<Kernel>,
    pending: Keyed<Pending>,
    events: RingBuf<MapData>,
    scan: Option<BTreeMap<u32, Entries>>,
}

/// One process's entries in the keyed maps.
#[derive(Default)]
struct Entries {
    counts: Vec<(Key, Count)>,
    kernels: Vec<(Key, Kernel)>,
    pending: Vec<Key>,
}

impl Maps {
    /// Takes the maps over, and tells the probes what to do.
    pub(super) fn take(ebpf: &mut Ebpf, options: Options) -> Result<Self> {
        let mut specs: Array<_, Plain<Spec>> = take(ebpf, "SPECS")?;
        for (index, symbol) in (0..).zip(&SYMBOLS) {
            specs.set(index, Plain(plan::spec(symbol, &options).unwrap_or_default()), 0)?;
        }
        let mut maps = Self {
            options,
            config: take(ebpf, "CONFIG")?,
            strays: take(ebpf, "STRAYS")?,
            processes: take(ebpf, "PROCESSES")?,
            counts: take(ebpf, "COUNTS")?,
            kernels: take(ebpf, "KERNELS")?,
            pending: take(ebpf, "PENDING")?,
            events: take(ebpf, "EVENTS")?,
            scan: None,
        };
        let (only_pid, cgroup) = (options.only_pid.unwrap_or(0), options.cgroup.unwrap_or(0));
        let wanted_pid = options.wanted_pid.unwrap_or(0);
        let mut config = Config { only_pid, wanted_pid, cgroup, enabled: 1, ..Config::default() };
        if let Some(namespace) = own_pid_namespace() {
            // The helper wants the kernel's own encoding of a device number.
            let (major, minor) = (libc::major(namespace.dev()), libc::minor(namespace.dev()));
            config.namespace_device = u64::from(major) << 20 | u64::from(minor);
            config.namespace_inode = namespace.ino();
        }
        maps.config.set(0, Plain(config), 0)?;
        Ok(maps)
    }

    /// Makes the probes record nothing more, so that the totals agree with each other.
    pub fn freeze(&mut self) -> Result<()> {
        Ok(self.config.set(0, Plain(Config::default()), 0)?)
    }

    /// Every event that was sent before the returned time, and perhaps some later ones. That is
    /// `time`, unless there are very many.
    pub fn drain(&mut self, time: u64) -> (Vec<Record>, u64) {
        let mut records: Vec<Record> = Vec::new();
        while records.last().is_none_or(|record| record.time <= time) {
            if let Some(last) = records.get(MAX_DRAINED).map(|record| record.time) {
                return (records, last - 1);
            }
            match self.events.next().map(|bytes| decode::record(&bytes)) {
                Some(record) => records.extend(record),
                // An event that is still being written hides the finished ones behind it.
                None if self.has_unread_events() => std::thread::yield_now(),
                None => break,
            }
        }
        (records, time)
    }

    /// The processes that have made a call.
    pub fn callers(&self) -> Result<Vec<u32>> {
        Ok(batch::entries(&self.processes)?.into_iter().map(|(pid, _)| pid).collect())
    }

    pub fn all_launches(&self) -> Result<BTreeMap<u32, u64>> {
        Ok(batch::entries(&self.processes)?
            .into_iter()
            .map(|(pid, it)| (pid, it.0.launches))
            .collect())
    }

    /// Whether the process has made a call, and is not ignored.
    pub fn is_recording(&self, pid: u32) -> Result<bool> {
        Ok(self.state(pid)?.is_some_and(|state| state.ignored == 0))
    }

    /// Stops recording a process's calls.
    pub fn ignore(&mut self, pid: u32) -> Result<()> {
        if self.is_recording(pid)? {
            self.processes.insert(pid, Plain(Process { ignored: 1, ..Process::default() }), 0)?;
        }
        Ok(())
    }

    /// The user id and the cgroup's id of a process that has made a call.
    pub fn owner(&self, pid: u32) -> Result<Option<(u32, u64)>> {
        Ok(self.state(pid)?.map(|state| (state.user as u32, state.cgroup)))
    }

    /// A process's launches so far.
    pub fn launches(&self, pid: u32) -> Result<u64> {
        Ok(self.state(pid)?.map_or(0, |state| state.launches))
    }

    /// Has the probes name a process's kernels afresh. The whole entry is replaced, so whatever
    /// they add to it meanwhile is lost.
    pub fn renew_handles(&mut self, pid: u32) -> Result<()> {
        let Some(state) = self.state(pid)? else { return Ok(()) };
        // Far past any generation that the probes reach meanwhile.
        let generation = state.generation + (1 << 32);
        Ok(self.processes.insert(pid, Plain(Process { generation, ..state }), 0)?)
    }

    /// What the kernel has counted so far, by pid.
    pub fn counters(&self) -> Result<BTreeMap<u32, Counters>> {
        let mut scan = self.scan()?;
        let counters =
            |(pid, Plain(state))| (pid, self.sum(state, &scan.remove(&pid).unwrap_or_default()));
        Ok(batch::entries(&self.processes)?.into_iter().map(counters).collect())
    }

    /// Removes and returns all that the kernel has counted for a process. One scan of the maps serves
    /// many, so the process must have made its last call before the last [`Self::forget_scan`].
    pub fn harvest(&mut self, pid: u32) -> Result<Counters> {
        let Some(state) = self.state(pid)? else { return Ok(Counters::default()) };
        let mut scan = self.scan.take().map_or_else(|| self.scan_all(), Ok)?;
        let entries = scan.remove(&pid).unwrap_or_default();
        self.scan = Some(scan);
        // An entry may be gone: the process itself deletes that of a call which returns.
        entries.counts.iter().for_each(|(key, _)| _ = self.counts.remove(&Plain(*key)));
        entries.kernels.iter().for_each(|(key, _)| _ = self.kernels.remove(&Plain(*key)));
        entries.pending.iter().for_each(|key| _ = self.pending.remove(&Plain(*key)));
        self.processes.remove(&pid)?;
        Ok(self.sum(state, &entries))
    }

    pub fn forget_scan(&mut self) {
        self.scan = None;
    }

    fn scan_all(&self) -> Result<BTreeMap<u32, Entries>> {
        let mut all = self.scan()?;
        for (Plain(key), _) in batch::entries(&self.pending)? {
            all.entry(key.pid).or_default().pending.push(key);
        }
        Ok(all)
    }

    /// Leaves out the calls in progress.
    fn scan(&self) -> Result<BTreeMap<u32, Entries>> {
        let mut all = BTreeMap::<_, Entries>::new();
        // Kernels first: read after the calls, they could add up to more.
        for (Plain(key), Plain(kernel)) in batch::entries(&self.kernels)? {
            all.entry(key.pid).or_default().kernels.push((key, kernel));
        }
        for (Plain(key), Plain(count)) in batch::entries(&self.counts)? {
            all.entry(key.pid).or_default().counts.push((key, count));
        }
        Ok(all)
    }

    fn sum(&self, Process { launches, lost, .. }: Process, entries: &Entries) -> Counters {
        let tallies =
            entries.counts.iter().filter_map(|&(key, count)| self.tally(key, count)).collect();
        let handles =
            entries.kernels.iter().map(|(key, kernel)| (key.item, kernel.launches)).collect();
        Counters { tallies, handles, launches, lost: lost.into() }
    }

    pub fn strays(&self) -> Result<Strays> {
        Ok(self.strays.get(&0, 0)?.0)
    }

    fn tally(&self, key: Key, Count { calls, bytes, nanoseconds }: Count) -> Option<Tally> {
        let function = Function(SYMBOLS.get(key.symbol as usize).filter(|it| it.kind().is_some())?);
        let outcome = match key.item {
            Key::ENTERED => Outcome::Entered {
                watched: plan::spec(&function, &self.options)?.has(Spec::RETURNS),
            },
            status => Outcome::Returned { status: status as i32 },
        };
        Some(Tally { function, outcome, calls, bytes, nanoseconds })
    }

    fn state(&self, pid: u32) -> Result<Option<Process>> {
        match self.processes.get(&pid, 0) {
            Err(MapError::KeyNotFound) => Ok(None),
            state => Ok(Some(state?.0)),
        }
    }

    fn has_unread_events(&self) -> bool {
        poll(&mut [PollFd::new(self.events.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }
}

fn take<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<M> {
    Ok(ebpf.take_map(name).with_context(|| format!("the object has no map {name}"))?.try_into()?)
}
