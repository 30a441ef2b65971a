//! The processes' totals, summed by workload for the metrics.
//!
//! A workload is the processes that have the same labels. There is a limit on how many are kept, and
//! each is dropped some time after its last process.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use utpx_common::api::Op;
use utpx_model::aggregate::memory_name;
use utpx_model::recorded::{Function, Gpu, ProcessId};
use utpx_model::report::ProcessReport;
use utpx_model::text;
use utpx_model::text::Raw;
use utpx_model::verdict::Verdict;

use super::metrics::{self, Metric, Page};

const MAX_LABEL_CHARS: usize = 128;

/// The names that dcgm-exporter also has are spelled as it spells them.
const LABELS: [&str; 9] =
    ["vendor", "program", "user", "hpc_job", "namespace", "pod", "container", "gpu", "UUID"];

type Labels = [String; LABELS.len()];
/// A metric, with the value of its own label if it has one.
type Series = (&'static Metric, &'static str);

struct Workload {
    values: BTreeMap<Series, f64>,
    last_seen: Instant,
}

/// What has been added to the counters for one process.
struct Added {
    counters: BTreeMap<Series, u64>,
    when: Instant,
}

pub struct Fleet {
    most: usize,
    expiry: Duration,
    workloads: BTreeMap<Labels, Workload>,
    added: HashMap<ProcessId, Added>,
    /// By pid, since the last round.
    estimates: HashMap<u32, u64>,
}

impl Fleet {
    pub fn new(most: usize, expiry: Duration) -> Self {
        let (workloads, added, estimates) = Default::default();
        Self { most, expiry, workloads, added, estimates }
    }

    pub fn estimate(&mut self, pid: u32, launches: u64) {
        *self.estimates.entry(pid).or_default() += launches;
    }

    /// Counts a process that has ended.
    pub fn retire(&mut self, process: &ProcessReport, now: Instant) {
        self.count(process, now);
        self.added.remove(&process.id);
        self.add(
            labels(process, main_gpu(process)),
            (&metrics::EXITS, process.assessment.verdict.name()),
            1.0,
            now,
        );
    }

    /// Sets the gauges from all the running processes.
    pub fn round<'a>(&mut self, running: impl Iterator<Item = &'a ProcessReport>, now: Instant) {
        for workload in self.workloads.values_mut() {
            workload
                .values
                .iter_mut()
                .filter(|(series, _)| !series.0.is_counter())
                .for_each(|it| *it.1 = 0.0);
        }
        for process in running {
            self.count(process, now);
            let own = labels(process, main_gpu(process));
            let findings =
                process.findings.iter().map(|it| ((&metrics::FINDINGS, it.kind.into()), 1));
            let gauges = [
                ((&metrics::PROCESSES, process.assessment.verdict.name()), 1),
                ((&metrics::STRANDED, ""), stranded_bytes(process)),
                ((&metrics::AGENT_PROCESSES, ""), process.agent.into()),
            ];
            for (series, value) in gauges.into_iter().chain(findings) {
                self.add(own.clone(), series, value as f64, now);
            }
            for row in &process.totals.memory_by_device {
                let there =
                    labels(process, row.device.and_then(|it| process.gpus.get(it as usize)));
                for (kind, usage) in
                    row.memory.rows().into_iter().filter(|(_, it)| it.allocations != 0)
                {
                    self.add(
                        there.clone(),
                        (&metrics::MEMORY, memory_name(kind)),
                        usage.live_bytes as f64,
                        now,
                    );
                }
            }
        }
        self.estimates.clear();
        self.workloads.retain(|_, workload| now - workload.last_seen <= self.expiry);
    }

    pub fn write(&self, page: &mut Page) {
        for (labels, workload) in &self.workloads {
            for (&(metric, own), value) in &workload.values {
                page.add(
                    metric,
                    LABELS.into_iter().zip(labels.iter().map(String::as_str)),
                    own,
                    *value,
                );
            }
        }
    }

    fn count(&mut self, process: &ProcessReport, now: Instant) {
        let totals = &process.totals;
        let is_allocation = |name| {
            Function::named(name).is_some_and(|it| {
                matches!(
                    it.op,
                    Op::Alloc { .. }
                        | Op::AllocPitched { .. }
                        | Op::AllocVolume { .. }
                        | Op::AllocOpaque { .. }
                )
            })
        };
        let failures =
            totals.calls.iter().filter(|(name, _)| is_allocation(name)).map(|(_, it)| it.errors);
        let mut counters = BTreeMap::from([
            ((&metrics::LAUNCHES, "counted"), totals.launches + totals.graph_launches),
            ((&metrics::DROPPED, ""), totals.missed.dropped_events + totals.missed.dropped_updates),
        ]);
        if !totals.missed.returns {
            counters.insert((&metrics::FAILED_ALLOCATIONS, ""), failures.sum());
        }
        let kinds = totals.memory.rows().into_iter().filter(|(_, usage)| usage.allocations != 0);
        counters.extend(
            kinds.map(|(kind, it)| ((&metrics::ALLOCATIONS, memory_name(kind)), it.allocations)),
        );
        counters.extend(process.agent_status.iter().flat_map(|agent| {
            [
                ((&metrics::AGENT_MIRRORED, ""), agent.mirrored_bytes),
                ((&metrics::AGENT_MOVED, "up"), agent.bytes_up),
                ((&metrics::AGENT_MOVED, "down"), agent.bytes_down),
                ((&metrics::AGENT_FAULTS, ""), agent.faults),
                ((&metrics::AGENT_DEMOTIONS, ""), agent.demoted),
            ]
        }));

        let added =
            self.added.entry(process.id).or_insert(Added { counters: BTreeMap::new(), when: now });
        let seconds = (now - std::mem::replace(&mut added.when, now)).as_secs_f64();
        let mut more =
            vec![((&metrics::STRANDED_TIME, ""), stranded_bytes(process) as f64 * seconds)];
        for (series, total) in counters {
            // The agent's counters are the process's word, and may go down.
            let before = added.counters.entry(series).or_default();
            more.push((series, total.saturating_sub(*before) as f64));
            *before = total.max(*before);
        }
        let estimate = self.estimates.remove(&process.pid).filter(|&launches| launches != 0);
        more.extend(estimate.map(|launches| ((&metrics::LAUNCHES, "estimated"), launches as f64)));
        let own = labels(process, main_gpu(process));
        more.into_iter().for_each(|(series, value)| self.add(own.clone(), series, value, now));
    }

    /// With no room, a workload that has ended makes way, or else the new one is summed with the rest.
    fn add(&mut self, mut labels: Labels, series: Series, value: f64, now: Instant) {
        if self.workloads.len() >= self.most && !self.workloads.contains_key(&labels) {
            let has_ended = |workload: &Workload| now - workload.last_seen > metrics::SCRAPE_GRACE;
            let oldest = self.workloads.iter().min_by_key(|(_, workload)| workload.last_seen);
            match oldest
                .filter(|(_, workload)| has_ended(workload))
                .map(|(labels, _)| labels.clone())
            {
                Some(oldest) => drop(self.workloads.remove(&oldest)),
                None => labels = labels_of_the_rest(),
            }
        }
        let workload = self
            .workloads
            .entry(labels)
            .or_insert(Workload { values: BTreeMap::new(), last_seen: now });
        *workload.values.entry(series).or_default() += value;
        workload.last_seen = now;
    }
}

/// The managed memory that kernels reach over the link.
fn stranded_bytes(process: &ProcessReport) -> u64 {
    let mirrored = process.agent_status.as_ref().map_or(0, |agent| agent.mirrored_bytes);
    let live = process.totals.all_managed().live_bytes.saturating_sub(mirrored);
    if process.assessment.verdict == Verdict::Mirror { live } else { 0 }
}

/// The only one that it has, or the one on which it has had the most memory.
fn main_gpu(process: &ProcessReport) -> Option<&Gpu> {
    let rows = process.totals.memory_by_device.iter().filter(|row| row.device.is_some());
    let fullest =
        rows.max_by_key(|row| row.memory.device.peak_bytes.max(row.memory.managed.peak_bytes));
    match &process.gpus[..] {
        [only] => Some(only),
        gpus => gpus.get(fullest?.device? as usize),
    }
}

/// For all the workloads that have no room.
fn labels_of_the_rest() -> Labels {
    LABELS.map(|name| if name == "program" { "(other)".into() } else { String::new() })
}

fn labels(process: &ProcessReport, gpu: Option<&Gpu>) -> Labels {
    let identity = &process.identity;
    let plain = |raw: Option<&Raw>| {
        raw.map(|it| text::cut(&it.to_string(), MAX_LABEL_CHARS)).unwrap_or_default()
    };
    let program =
        identity.executable.as_ref().and_then(|it| it.rsplit(|&byte| byte == b'/').next());
    let program = program.map(|name| Raw::new(name.strip_suffix(b" (deleted)").unwrap_or(name)));
    [
        process.vendors.iter().map(|vendor| vendor.0.name()).collect::<Vec<_>>().join(","),
        plain(Some(program.as_ref().unwrap_or(&process.name))),
        plain(identity.user.clone().or(identity.uid.map(|uid| Raw::new(uid.to_string()))).as_ref()),
        plain(identity.job.as_ref()),
        plain(identity.namespace.as_ref()),
        plain(identity.pod.as_ref()),
        plain(identity.container.as_ref()),
        gpu.map(|gpu| gpu.index.to_string()).unwrap_or_default(),
        plain(gpu.and_then(|gpu| gpu.uuid.as_ref())),
    ]
}
