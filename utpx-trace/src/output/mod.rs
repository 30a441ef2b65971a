//! The report, as text or as JSON, and the other forms that a trace takes.
//!
//! The JSON is a promise: within one [`SCHEMA`], fields are added and never changed or removed.
//! Whatever came from a traced process is [`Raw`], or plain text already.

pub mod alerts;
mod call;
mod events;
mod flamegraph;
mod human;
pub mod memory;
mod perfetto;
pub mod tables;
pub mod units;

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Write};
use std::rc::Rc;

use anyhow::{Context, Result};
use serde::Serialize;

pub use events::Printer;
pub use flamegraph::{Flames, Weight};
pub use human::{assessment, heading, trace_missed};
pub use perfetto::Timeline;

use crate::cli::Format;
use crate::discover::{Gpu, Identity};
use crate::findings::Finding;
use crate::inject::status::AgentStatus;
use crate::journal::{ProcessId, Shortage, TraceMissed, VendorName};
use crate::model::Totals;
use crate::recording::Condition;
use crate::text::Raw;
use crate::verdict::Judgement;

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
    pub judgement: Judgement,
}

pub fn write(report: &Report, format: Format, out: impl Write) -> Result<()> {
    deliver(report, human::write, format, out)
}

/// Writes any report as JSON, or through `as_text`.
pub fn deliver<R: Serialize, W: Write>(
    report: &R,
    as_text: fn(&R, &mut BufWriter<W>) -> io::Result<()>,
    format: Format,
    out: W,
) -> Result<()> {
    let mut out = BufWriter::new(out);
    let written = match format {
        Format::Text => as_text(report, &mut out),
        Format::Json => serde_json::to_writer_pretty(&mut out, report)
            .map_err(io::Error::from)
            .and_then(|()| writeln!(out)),
    };
    settle(written.and_then(|()| out.flush()))
}

/// What the writing of a report comes to.
pub fn settle(written: io::Result<()>) -> Result<()> {
    match written {
        // The reader has seen all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the report"),
    }
}

#[cfg(test)]
mod tests;
