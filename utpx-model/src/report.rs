//! The report's data.
//!
//! The JSON is a promise: within one [`SCHEMA`], fields are added and never changed or removed.
//! Whatever came from a traced process is [`Raw`], or plain text already.

use std::collections::BTreeSet;
use std::rc::Rc;

use serde::Serialize;

use crate::aggregate::{Origin, Stack, Totals};
use crate::findings::Finding;
use crate::recorded::{AgentStatus, Function, Gpu, Identity, ProcessId, TraceMissed, VendorName};
use crate::text::Raw;
use crate::verdict::Assessment;

pub const SCHEMA: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    pub schema: u32,
    pub started_unix_seconds: f64,
    pub duration_seconds: f64,
    pub missed: TraceMissed,
    /// Those that ended long ago, in a trace of very many.
    pub omitted_processes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recording: Option<Condition>,
    /// In the order in which they started.
    pub processes: Vec<Rc<ProcessReport>>,
}

#[derive(Serialize)]
pub struct ProcessReport {
    #[serde(skip)]
    pub id: ProcessId,
    pub pid: u32,
    pub name: Raw,
    pub exited: bool,
    pub agent: bool,
    pub agent_status: Option<AgentStatus>,
    pub vendors: BTreeSet<VendorName>,
    #[serde(flatten)]
    pub identity: Identity,
    pub gpus: Vec<Gpu>,
    #[serde(flatten)]
    pub totals: Totals,
    pub failed_allocations: Vec<Shortage>,
    pub findings: Vec<Finding>,
    #[serde(flatten)]
    pub assessment: Assessment,
}

#[derive(Clone, Debug, Serialize)]
pub struct Shortage {
    #[serde(skip)]
    pub process: (u32, Raw),
    pub at_seconds: f64,
    pub function: Function,
    pub status: i32,
    /// Zero if the size is not known.
    pub bytes: u64,
    pub device: Option<u32>,
    /// The largest is first.
    pub holders: Vec<Holder>,
    /// Processes that were traced late, and may hold more than is known.
    pub partly_known: Vec<u32>,
}

/// What one library holds in one process.
#[derive(Clone, Debug, Serialize)]
pub struct Holder {
    pub pid: u32,
    pub name: Raw,
    #[serde(flatten)]
    pub origin: Origin,
    pub allocations: u64,
    pub bytes: u64,
    /// That of its largest site.
    pub stack: Stack,
}

/// What reading a recording found wrong with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Condition {
    /// The trace's end is not in it.
    pub cut_short: bool,
    /// What follows the last whole record.
    pub unread_bytes: u64,
    /// Whole records that only a later release understands.
    pub skipped_records: u64,
}
