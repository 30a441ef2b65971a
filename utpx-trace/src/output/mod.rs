//! The report, as text or as JSON, and the other forms that a trace takes.

pub mod alerts;
mod call;
mod events;
mod flamegraph;
mod human;
pub mod memory;
mod perfetto;
pub mod tables;

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
pub use events::Printer;
pub use flamegraph::{Flames, Weight};
pub use human::{assessment, heading, trace_missed};
pub use perfetto::Timeline;
use serde::Serialize;
use utpx_model::report::Report;

use crate::options::Format;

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
