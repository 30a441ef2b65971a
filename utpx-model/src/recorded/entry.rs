//! The entries. Recordings store these types; see `recording` for how they may change.
//!
//! Times are nanoseconds since the trace began.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utpx_common::api::Vendor;

use crate::recorded::{AgentStatus, Counters, Environment, Event, Gpu, Identity, Kinds, Topology};
use crate::text::Raw;

/// Unlike a pid, it is never reused. It grows in the order of starting.
pub type ProcessId = u64;

#[derive(Debug, Serialize, Deserialize)]
pub enum Entry {
    /// The first.
    #[serde(rename = "Began")]
    Header(TraceHeader),
    /// Comes before anything else about a process, and again when the facts change.
    #[serde(rename = "Described")]
    ProcessInfo(ProcessId, Box<ProcessInfo>),
    #[serde(rename = "Did")]
    Event(ProcessId, Event),
    /// The kernel's counts so far.
    #[serde(rename = "Counted")]
    Counters(ProcessId, Counters),
    /// What its agent says that it has done so far.
    #[serde(rename = "Agent")]
    AgentStatus(ProcessId, Box<AgentStatus>),
    /// The last about a process. Unless it `exited`, the trace is ending.
    #[serde(rename = "Left")]
    ProcessEnd { process: ProcessId, exited: bool },
    /// What follows happened before `time`, by when this much had been missed.
    #[serde(rename = "Reached")]
    Progress { time: u64, missed: TraceMissed },
    /// The last.
    #[serde(rename = "Ended")]
    End,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TraceHeader {
    pub unix_nanoseconds: u64,
    pub scope: Scope,
    /// Or why it could not be read.
    pub topology: Result<Topology, String>,
    pub has_returns: bool,
    /// The calls that come with whole stacks.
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

/// What is known of a process besides its calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub pid: u32,
    pub name: Raw,
    /// Zero if it was there before the trace.
    pub started: u64,
    pub has_agent: bool,
    /// Those whose library it has loaded.
    pub vendors: BTreeSet<VendorName>,
    /// Read when it loads HIP.
    pub environment: Option<Environment>,
    pub late_attach: bool,
    pub unprobed_library: bool,
    pub identity: Identity,
    /// In the order in which it numbers them. Empty if that is not known.
    pub gpus: Vec<Gpu>,
    /// Its launches have not all been counted.
    #[serde(default)]
    pub sampled: bool,
    /// Another process had its pid so shortly before or after that their counts may be mixed.
    #[serde(default)]
    pub reused_pid: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VendorName(#[serde(with = "Names")] pub Vendor);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Vendor", rename_all = "lowercase")]
enum Names {
    Cuda,
    Hip,
    Xpu,
}

/// What was missed that belongs to no known process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TraceMissed {
    /// Notices of a fork, exec, exit or library load.
    pub dropped_notices: u64,
    /// Calls from a pid namespace other than the tracer's, when that is not the initial one.
    pub foreign_calls: u64,
    /// Calls from processes for which the kernel's table had no room.
    pub overflow_calls: u64,
}
