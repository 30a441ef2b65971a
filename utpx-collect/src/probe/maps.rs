//! Configures the probes through their maps, and reads their counters.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use aya::Ebpf;
use utpx_common::api::SYMBOLS;
use utpx_common::event::{Config, Count, Kernel, Key, Pending, Process, Spec};
use utpx_linux::procfs::own_pid_namespace;
use utpx_model::recorded::{Counters, Function, Outcome, Tally};

use super::pod_map::{Array, HashMap};
use super::{Options, plan};

pub struct Maps {
    options: Options,
    config: Array<Config>,
    processes: HashMap<u32, Process>,
    counts: HashMap<Key, Count>,
    kernels: HashMap<Key, Kernel>,
    pending: HashMap<Key, Pending>,
    /// The entries as of the last scan, from which [`Self::harvest`] takes each process's.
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
    /// Takes the maps out of the object, and writes the probes' configuration.
    pub(super) fn take(ebpf: &mut Ebpf, options: Options) -> Result<Self> {
        let mut specs = Array::take(ebpf, "SPECS")?;
        for (index, symbol) in (0..).zip(&SYMBOLS) {
            specs.set(index, plan::spec(symbol, &options).unwrap_or_default())?;
        }
        let mut maps = Self {
            options,
            config: Array::take(ebpf, "CONFIG")?,
            processes: HashMap::take(ebpf, "PROCESSES")?,
            counts: HashMap::take(ebpf, "COUNTS")?,
            kernels: HashMap::take(ebpf, "KERNELS")?,
            pending: HashMap::take(ebpf, "PENDING")?,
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
        maps.config.set(0, config)?;
        Ok(maps)
    }

    /// Makes the probes record nothing more, so that the totals agree with each other.
    pub fn freeze(&mut self) -> Result<()> {
        self.config.set(0, Config::default())
    }

    /// The processes that have made a call.
    pub fn callers(&self) -> Result<Vec<u32>> {
        Ok(self.processes.entries()?.into_iter().map(|(pid, _)| pid).collect())
    }

    pub fn all_launches(&self) -> Result<BTreeMap<u32, u64>> {
        Ok(self.processes.entries()?.into_iter().map(|(pid, it)| (pid, it.launches)).collect())
    }

    /// Whether the process has made a call, and is not ignored.
    pub fn is_recording(&self, pid: u32) -> Result<bool> {
        Ok(self.processes.get(pid)?.is_some_and(|state| state.ignored == 0))
    }

    /// Stops recording a process's calls.
    pub fn ignore(&mut self, pid: u32) -> Result<()> {
        if self.is_recording(pid)? {
            self.processes.insert(pid, Process { ignored: 1, ..Process::default() })?;
        }
        Ok(())
    }

    /// The user id and the cgroup's id of a process that has made a call.
    pub fn owner(&self, pid: u32) -> Result<Option<(u32, u64)>> {
        Ok(self.processes.get(pid)?.map(|state| (state.user as u32, state.cgroup)))
    }

    /// A process's launches so far.
    pub fn launches(&self, pid: u32) -> Result<u64> {
        Ok(self.processes.get(pid)?.map_or(0, |state| state.launches))
    }

    /// Makes the probes send the names of a process's kernels again. The whole entry is replaced, so whatever
    /// they add to it meanwhile is lost.
    pub fn renew_handles(&mut self, pid: u32) -> Result<()> {
        let Some(state) = self.processes.get(pid)? else { return Ok(()) };
        // Far past any generation that the probes reach meanwhile.
        let generation = state.generation + (1 << 32);
        self.processes.insert(pid, Process { generation, ..state })
    }

    /// What the kernel has counted so far, by pid.
    pub fn counters(&self) -> Result<BTreeMap<u32, Counters>> {
        let mut scan = self.scan()?;
        let counters =
            |(pid, state)| (pid, self.sum(state, &scan.remove(&pid).unwrap_or_default()));
        Ok(self.processes.entries()?.into_iter().map(counters).collect())
    }

    /// Removes and returns all that the kernel has counted for a process. One scan of the maps serves
    /// many, so the process must have made its last call before the last [`Self::forget_scan`].
    pub fn harvest(&mut self, pid: u32) -> Result<Counters> {
        let Some(state) = self.processes.get(pid)? else { return Ok(Counters::default()) };
        let mut scan = self.scan.take().map_or_else(|| self.scan_all(), Ok)?;
        let entries = scan.remove(&pid).unwrap_or_default();
        self.scan = Some(scan);
        // An entry may be gone: the process itself deletes that of a call which returns.
        entries.counts.iter().for_each(|(key, _)| _ = self.counts.remove(*key));
        entries.kernels.iter().for_each(|(key, _)| _ = self.kernels.remove(*key));
        entries.pending.iter().for_each(|key| _ = self.pending.remove(*key));
        self.processes.remove(pid)?;
        Ok(self.sum(state, &entries))
    }

    pub fn forget_scan(&mut self) {
        self.scan = None;
    }

    fn scan_all(&self) -> Result<BTreeMap<u32, Entries>> {
        let mut all = self.scan()?;
        for (key, _) in self.pending.entries()? {
            all.entry(key.pid).or_default().pending.push(key);
        }
        Ok(all)
    }

    /// Reads every process's entries, except for its pending calls.
    fn scan(&self) -> Result<BTreeMap<u32, Entries>> {
        let mut all = BTreeMap::<_, Entries>::new();
        // Kernels first. Read after the calls, their launches could add up to more than the calls.
        for (key, kernel) in self.kernels.entries()? {
            all.entry(key.pid).or_default().kernels.push((key, kernel));
        }
        for (key, count) in self.counts.entries()? {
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

    fn tally(&self, key: Key, Count { calls, bytes, nanoseconds }: Count) -> Option<Tally> {
        let function = Function(SYMBOLS.get(key.symbol as usize).filter(|it| it.kind.is_some())?);
        let outcome = match key.item {
            Key::ENTERED => Outcome::Entered {
                watched: plan::spec(&function, &self.options)?.has(Spec::RETURNS),
            },
            status => Outcome::Returned { status: status as i32 },
        };
        Some(Tally { function, outcome, calls, bytes, nanoseconds })
    }
}
