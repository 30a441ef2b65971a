//! Each process's rates between the last two reports.

use std::collections::HashMap;
use std::rc::Rc;

use utpx_model::recorded::ProcessId;
use utpx_model::report::{ProcessReport, Report};

pub struct Rates {
    report: Report,
    rows: Vec<Row>,
}

/// The rates are per second.
pub struct Row {
    pub process: Rc<ProcessReport>,
    pub calls: f64,
    pub launches: f64,
    pub copied_bytes: f64,
    /// It is new, has ended or has made a call.
    pub has_changed: bool,
}

impl Rates {
    pub fn new(report: Report) -> Self {
        Self { rows: rows(&report, &HashMap::new(), 1.0), report }
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    pub fn update(&mut self, report: Report) {
        let before = self.report.processes.iter().map(|process| (process.id, &**process)).collect();
        let seconds = (report.duration_seconds - self.report.duration_seconds).max(1e-3);
        *self = Self { rows: rows(&report, &before, seconds), report };
    }
}

impl Row {
    pub fn live_bytes(&self) -> u64 {
        self.process.totals.memory.live_bytes()
    }
}

fn rows(report: &Report, before: &HashMap<ProcessId, &ProcessReport>, seconds: f64) -> Vec<Row> {
    let row = |process: &Rc<ProcessReport>| {
        let earlier = before.get(&process.id).copied();
        let rate = |total: fn(&ProcessReport) -> u64| {
            total(process).saturating_sub(earlier.map_or(0, total)) as f64 / seconds
        };
        let calls = rate(|it| it.totals.all_calls());
        Row {
            process: process.clone(),
            calls,
            launches: rate(|it| it.totals.launches + it.totals.graph_launches),
            copied_bytes: rate(|it| {
                it.totals.copied_bytes.rows().iter().fold(0, |sum, row| row.1.saturating_add(sum))
            }),
            has_changed: calls > 0.0 || earlier.is_none_or(|it| it.exited != process.exited),
        }
    };
    report.processes.iter().map(row).collect()
}
