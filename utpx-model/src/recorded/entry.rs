//! The entries of a trace.
//!
//! Times are nanoseconds since the trace began.

use serde::{Deserialize, Serialize};

use super::{AgentStatus, Counters, Event, Kinds, ProcessInfo, Raw, Topology, TopologyDetails};

/// Unlike a pid, it is never reused. It grows in the order of starting.
pub type ProcessId = u64;

#[derive(Debug, Serialize, Deserialize)]
pub enum Entry {
    /// Always the first entry.
    #[serde(rename = "Began")]
    Header(TraceHeader),
    /// Precedes every other entry about a process, and is repeated when the information changes.
    #[serde(rename = "Described")]
    ProcessInfo(ProcessId, Box<ProcessInfo>),
    #[serde(rename = "Did")]
    Event(ProcessId, Event),
    /// The process's kernel counters so far.
    #[serde(rename = "Counted")]
    Counters(ProcessId, Counters),
    /// The settings and counters of the process's agent so far.
    #[serde(rename = "Agent")]
    AgentStatus(ProcessId, Box<AgentStatus>),
    /// The last entry about a process. Unless it `exited`, the trace is ending.
    #[serde(rename = "Left")]
    ProcessEnd { process: ProcessId, exited: bool },
    /// The entries that follow happened before `time`. `missed` is the total by then.
    #[serde(rename = "Reached")]
    Progress { time: u64, missed: TraceMissed },
    /// The last entry of a complete trace.
    #[serde(rename = "Ended")]
    End,
    /// Follows the header, on a machine with AMD GPUs.
    TopologyDetails(TopologyDetails),
    /// Whether the process started with `HSA_USE_SVM=0`. Until this entry, it did not.
    SvmDisabled(ProcessId, bool),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TraceHeader {
    pub unix_nanoseconds: u64,
    pub scope: Scope,
    /// The error says why it could not be read.
    pub topology: Result<Topology, String>,
    pub has_returns: bool,
    /// The kinds of call that have full call stacks.
    pub stacks: Kinds,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Scope {
    /// This command, and its descendants.
    Command(Vec<Raw>),
    Process(u32),
    Cgroup(Raw),
    Machine,
}

/// Losses that cannot be attributed to a known process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceMissed {
    /// Lost perf records of a fork, exec, exit or library load.
    pub dropped_notices: u64,
    /// Calls from a pid namespace other than the tracer's, when that is not the initial one.
    pub foreign_calls: u64,
    /// Calls from processes that did not fit in the probes' process map.
    pub overflow_calls: u64,
}
