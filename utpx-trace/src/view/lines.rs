//! The live view in a pipe: a line for each process that did something, and one for each finding.

use std::collections::HashSet;
use std::io::{self, Write};

use utpx_model::recorded::ProcessId;
use utpx_model::units::bytes;

use super::rates::{Rates, Row};

#[derive(Default)]
pub struct Lines {
    /// The findings that have been printed.
    printed: HashSet<(ProcessId, &'static str)>,
    is_closed: bool,
}

impl Lines {
    pub fn print(&mut self, rates: &Rates) {
        let mut text = String::new();
        for row @ Row { process, calls, launches, copied_bytes, .. } in
            rates.rows().iter().filter(|it| it.has_changed)
        {
            let places: String =
                process.identity.places().map(|place| format!(", {place}")).collect();
            let start = format!(
                "{:.1} s: pid {} ({}){places}",
                rates.report().duration_seconds,
                process.pid,
                process.name
            );
            text += &format!(
                "{start}: {calls:.0} calls/s, {launches:.0} launches/s, {}/s copied, {} live, verdict {}{}\n",
                bytes(*copied_bytes as u64),
                bytes(row.live_bytes()),
                process.assessment.verdict.name(),
                if process.exited { ", exited" } else { "" },
            );
            for finding in
                process.findings.iter().filter(|it| self.printed.insert((process.id, it.summary)))
            {
                text += &format!("{start}: finding: {}\n", finding.summary);
            }
            if process.exited {
                self.printed.retain(|(id, _)| *id != process.id);
            }
        }
        let written = io::stdout().write_all(text.as_bytes());
        self.is_closed |= written.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
    }

    pub fn is_open(&self) -> bool {
        !self.is_closed
    }
}
