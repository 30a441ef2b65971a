//! The report, as text or as JSON.
//!
//! The JSON is a promise: within one [`SCHEMA`], fields are added and never changed or removed.
//! Every string from a traced process is plain text before it gets here.

mod human;
pub mod units;

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::cli::Format;
use crate::model::Totals;
use crate::verdict::Judgement;

pub const SCHEMA: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    pub schema: u32,
    pub duration_seconds: f64,
    pub missed: TraceMissed,
    /// In the order in which they started.
    pub processes: Vec<ProcessReport>,
}

/// What was missed that belongs to no known process.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct TraceMissed {
    /// Notices of a fork, exec, exit or library load.
    pub dropped_notices: u64,
    /// Calls from a pid namespace other than the tracer's, when that is not the initial one.
    pub foreign_calls: u64,
    /// Calls from processes for which the kernel's table had no room.
    pub overflow_calls: u64,
}

#[derive(Serialize)]
pub struct ProcessReport {
    pub pid: u32,
    pub name: String,
    pub exited: bool,
    pub agent: bool,
    pub vendors: Vec<&'static str>,
    #[serde(flatten)]
    pub totals: Totals,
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
    match written.and_then(|()| out.flush()) {
        // The reader has seen all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the report"),
    }
}

#[cfg(test)]
mod tests;
