//! The tracer's side of the probes' maps.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, Map, MapData, MapError, RingBuf};
use aya::{Ebpf, Pod};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use utpx_common::api::{Op, SYMBOLS, Symbol};
use utpx_common::event::{Config, Count, Kernel, Key, Pending, Process, Spec, Strays};

use super::plain::Plain;
use super::{Options, Record, Returns, decode, plan};
use crate::model::{Counters, Outcome, Tally};

/// The inode of the initial pid namespace, which the kernel fixes.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

type Keyed<V> = HashMap<MapData, Plain<Key>, Plain<V>>;

pub struct Maps {
    returns: Returns,
    config: Array<MapData, Plain<Config>>,
    strays: Array<MapData, Plain<Strays>>,
    processes: HashMap<MapData, u32, Plain<Process>>,
    counts: Keyed<Count>,
    kernels: Keyed<Kernel>,
    pending: Keyed<Pending>,
    events: RingBuf<MapData>,
}

impl Maps {
    /// Takes the maps over, and tells the probes what to do.
    pub(super) fn take(ebpf: &mut Ebpf, options: Options) -> Result<Self> {
        let mut specs: Array<_, Plain<Spec>> = take(ebpf, "SPECS")?;
        for (index, symbol) in (0..).zip(&SYMBOLS) {
            specs.set(index, Plain(plan::spec(symbol, options.returns).unwrap_or_default()), 0)?;
        }
        let mut maps = Self {
            returns: options.returns,
            config: take(ebpf, "CONFIG")?,
            strays: take(ebpf, "STRAYS")?,
            processes: take(ebpf, "PROCESSES")?,
            counts: take(ebpf, "COUNTS")?,
            kernels: take(ebpf, "KERNELS")?,
            pending: take(ebpf, "PENDING")?,
            events: take(ebpf, "EVENTS")?,
        };
        let mut config =
            Config { only_pid: options.only_pid.unwrap_or(0), enabled: 1, ..Config::default() };
        // A kernel built without pid namespaces lacks the file.
        if let Ok(namespace) = fs::metadata("/proc/self/ns/pid")
            && namespace.ino() != INITIAL_PID_NAMESPACE
        {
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

    /// Every event that was sent before `time`, and perhaps some later ones.
    pub fn drain(&mut self, time: u64) -> Vec<Record> {
        let mut records: Vec<Record> = Vec::new();
        while records.last().is_none_or(|record| record.time <= time) {
            match self.events.next().map(|bytes| decode::record(&bytes)) {
                Some(record) => records.extend(record),
                // An event that is still being written hides the finished ones behind it.
                None if self.has_unread_events() => std::thread::yield_now(),
                None => break,
            }
        }
        records
    }

    /// The processes that have made a call.
    pub fn callers(&self) -> Result<Vec<u32>> {
        Ok(self.processes.keys().collect::<Result<_, _>>()?)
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

    /// Removes and returns all that the kernel has counted for a process.
    pub fn harvest(&mut self, pid: u32) -> Result<Counters> {
        let Some(state) = self.state(pid)? else { return Ok(Counters::default()) };
        let tally = |(key, count): (Key, Count)| {
            let symbol = SYMBOLS.get(key.symbol as usize).filter(|it| !is_registration(it))?;
            let outcome = match key.item {
                Key::ENTERED => Outcome::Entered {
                    watched: plan::spec(symbol, self.returns)?.has(Spec::RETURNS),
                },
                status => Outcome::Returned { status: status as i32 },
            };
            Some(Tally { symbol, outcome, calls: count.calls, bytes: count.bytes })
        };
        let tallies = remove(&mut self.counts, pid)?.into_iter().filter_map(tally).collect();
        let kernels = remove(&mut self.kernels, pid)?;
        let handles = kernels.iter().map(|(key, kernel)| (key.item, kernel.launches)).collect();
        remove(&mut self.pending, pid)?;
        self.processes.remove(&pid)?;
        Ok(Counters { tallies, handles, launches: state.launches, lost: state.lost })
    }

    pub fn strays(&self) -> Result<Strays> {
        Ok(self.strays.get(&0, 0)?.0)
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

/// Whether the function is called for a library's kernels as it loads or unloads. That happens in
/// every process that links one, and is no use of the GPU.
fn is_registration(symbol: &Symbol) -> bool {
    matches!(symbol.op, Op::KernelRegister { .. } | Op::Unregister)
}

fn take<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<M> {
    Ok(ebpf.take_map(name).with_context(|| format!("the object has no map {name}"))?.try_into()?)
}

/// Removes and returns a process's entries.
fn remove<V>(map: &mut Keyed<V>, pid: u32) -> Result<Vec<(Key, V)>>
where
    Plain<V>: Pod,
{
    let mut entries = Vec::new();
    for key in map.keys().collect::<Result<Vec<_>, _>>()? {
        // A walk starts again when the probes delete the key that it stands on, so a key may come
        // twice, or be gone.
        if key.0.pid == pid
            && let Ok(Plain(value)) = map.get(&key, 0)
            && map.remove(&key).is_ok()
        {
            entries.push((key.0, value));
        }
    }
    Ok(entries)
}
