//! The metrics' names, and Prometheus's text format. Others depend on these names and labels.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

/// A workload that has ended keeps its place for this long, so that it is scraped once more.
pub const SCRAPE_GRACE: Duration = Duration::from_secs(60);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Metric {
    name: &'static str,
    /// One that it has besides a workload's.
    label: &'static str,
    help: &'static str,
}

macro_rules! metrics {
    ($($constant:ident $name:literal [$($label:literal)?] $help:literal;)+) => {$(
        pub static $constant: Metric = Metric { name: $name, label: concat!($($label)?), help: $help };
    )+};
}

metrics! {
    PROCESSES "utpx_processes" ["verdict"] "Running processes that have loaded a GPU library.";
    EXITS "utpx_exits_total" ["verdict"] "Such processes that have ended, by their last verdict.";
    FINDINGS "utpx_findings" ["kind"] "Running processes with a finding.";
    MEMORY "utpx_memory_bytes" ["kind"] "Live memory that was seen to be allocated.";
    STRANDED "utpx_stranded_bytes" [] "Managed memory that kernels reach over the link.";
    STRANDED_TIME "utpx_stranded_byte_seconds_total" [] "Stranded memory, times how long it was so.";
    ALLOCATIONS "utpx_allocations_total" ["kind"] "Allocations that succeeded.";
    FAILED_ALLOCATIONS "utpx_failed_allocations_total" [] "Allocations that failed.";
    LAUNCHES "utpx_launches_total" ["how"] "Launches of kernels and graphs: counted, or estimated between windows.";
    DROPPED "utpx_dropped_events_total" [] "Events that were lost, which makes memory inexact.";
    AGENT_PROCESSES "utpx_agent_processes" [] "Running processes that have the agent.";
    AGENT_MIRRORED "utpx_agent_mirrored_bytes_total" [] "Managed memory that was given a mirror.";
    AGENT_MOVED "utpx_agent_moved_bytes_total" ["direction"] "What the agent copied up to the device, or down.";
    AGENT_FAULTS "utpx_agent_faults_total" [] "Host accesses that waited for the agent.";
    AGENT_DEMOTIONS "utpx_agent_demotions_total" [] "Mirrors that became host memory.";

    BUILD "utpx_build_info" ["version"] "Always 1.";
    DECISIONS "utpx_decisions_total" ["action"] "Decisions that were logged.";
    REMEMBERED "utpx_remembered_programs" ["state"] "Programs that were judged to need help, or that crashed under the agent.";
    POLICY_CURRENT "utpx_policy_current" [] "0 if the last reload failed, so that an older policy is in force.";
    STATE_SAVED "utpx_state_saved" [] "0 if the state file could not be written, so that a restart would lose verdicts and bans.";
    LIBRARIES "utpx_probed_libraries" [] "GPU libraries that have probes.";
    SAMPLING "utpx_sampling" [] "1 while launches are counted only in windows.";
    MISSED "utpx_missed_total" ["what"] "Notices and calls that could be given to no process.";
}

impl Metric {
    pub fn is_counter(&self) -> bool {
        self.name.ends_with("_total")
    }
}

/// Each metric's lines.
#[derive(Default)]
pub struct Page(BTreeMap<&'static Metric, String>);

impl Page {
    /// `own` is the value of the metric's own label. An empty label is left out.
    pub fn add<'a>(
        &mut self,
        metric: &'static Metric,
        labels: impl IntoIterator<Item = (&'a str, &'a str)>,
        own: &'a str,
        value: f64,
    ) {
        let labels =
            labels.into_iter().chain([(metric.label, own)]).filter(|(_, value)| !value.is_empty());
        let quoted = |(name, value): (&str, &str)| {
            format!(
                "{name}=\"{}\"",
                value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
            )
        };
        let labels = labels.map(quoted).collect::<Vec<_>>().join(",");
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        let _ = writeln!(self.0.entry(metric).or_default(), "{}{labels} {value}", metric.name);
    }

    pub fn set(&mut self, metric: &'static Metric, own: &str, value: u64) {
        self.add(metric, [], own, value as f64);
    }

    pub fn into_text(self) -> String {
        let family = |(metric @ Metric { name, help, .. }, lines): (&Metric, String)| {
            let kind = if metric.is_counter() { "counter" } else { "gauge" };
            format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{lines}")
        };
        self.0.into_iter().map(family).collect()
    }
}
