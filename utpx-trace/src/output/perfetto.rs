//! A timeline in the Trace Event format, which Perfetto opens: a slice for each call on its
//! thread's track, and a counter of each process's live memory.

use std::collections::HashMap;
use std::io::{self, Write};

use serde_json::{Value, json};
use utpx_model::journal::{Aggregator, Listener};
use utpx_model::recorded::{Action, Call, Entry, Event, ProcessId, ProcessInfo};
use utpx_model::{aggregate, text};

use super::call::{self, fields};
use super::tables;

const MAX_NAME_CHARS: usize = 200;

/// Above every real pid. A process whose pid an earlier one had gets a number from here on.
const FIRST_SPARE_PID: u64 = 1 << 22;

pub struct Timeline<W> {
    out: W,
    state: io::Result<()>,
    is_empty: bool,
    owners: HashMap<u32, ProcessId>,
    /// The process whose last call may have changed its memory, and when.
    changed: Option<(ProcessId, u64)>,
    shown_bytes: HashMap<ProcessId, u64>,
}

impl<W: Write> Timeline<W> {
    pub fn new(mut out: W) -> Self {
        let state = out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#);
        let (owners, shown_bytes) = Default::default();
        Self { out, state, is_empty: true, owners, changed: None, shown_bytes }
    }

    pub fn finish(mut self, aggregator: &Aggregator) -> io::Result<()> {
        self.show_memory(aggregator);
        self.state?;
        self.out.write_all(b"\n]}\n")?;
        self.out.flush()
    }

    fn pid(&mut self, id: ProcessId, facts: &ProcessInfo) -> u64 {
        let owner = *self.owners.entry(facts.pid).or_insert(id);
        if owner == id { facts.pid.into() } else { FIRST_SPARE_PID.saturating_add(id) }
    }

    fn show_call(&mut self, pid: u64, call: &Call, model: &aggregate::ProcessState) {
        let kernel = model.kernel_of(call);
        let name = match (&kernel, call.action) {
            (Some(kernel), Action::Launch { .. }) => text::cut(kernel, MAX_NAME_CHARS),
            _ => tables::function(call.function.0.name),
        };
        let (mut details, results) = fields(call, kernel);
        details.0.extend(results.0);
        details.0.push(("function", call::Value::Word(call.function.0.name)));
        let mut details = json!(details);
        details["status"] = json!(call.status);
        let frames = model.stack_of(call).map(tables::frames).unwrap_or_default();
        if !frames.is_empty() {
            details["stack"] = frames.iter().map(|frame| frame.trim_start()).collect();
        }
        self.write(&json!({
            "ph": "X", "name": name, "cat": call.function.kind.map(|kind| kind.name()),
            "pid": pid, "tid": call.thread,
            "ts": call.entered as f64 / 1e3, "dur": call.nanoseconds as f64 / 1e3, "args": details,
        }));
    }

    /// A call's effect is in the aggregator only once the next entry is heard.
    fn show_memory(&mut self, aggregator: &Aggregator) {
        let Some((id, time)) = self.changed.take() else { return };
        let Some((facts, model)) = aggregator.process(id) else { return };
        let bytes = model.live_bytes();
        if self.shown_bytes.insert(id, bytes).unwrap_or(0) != bytes {
            let pid = self.pid(id, facts);
            self.write(&json!({
                "ph": "C", "name": "GPU memory", "pid": pid, "ts": time as f64 / 1e3,
                "args": {"live bytes": bytes},
            }));
        }
    }

    fn write(&mut self, event: &Value) {
        let comma = if std::mem::take(&mut self.is_empty) { "" } else { "," };
        if self.state.is_ok() {
            self.state = write!(self.out, "{comma}\n{event}");
        }
    }
}

impl<W: Write> Listener for Timeline<W> {
    fn on_entry(&mut self, entry: &Entry, aggregator: &Aggregator) {
        self.show_memory(aggregator);
        match entry {
            Entry::ProcessInfo(id, facts) => {
                let (pid, name) = (self.pid(*id, facts), &facts.name);
                self.write(
                    &json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}),
                );
            }
            Entry::Event(id, Event::Call(call)) => {
                let Some((facts, model)) = aggregator.process(*id) else { return };
                let pid = self.pid(*id, facts);
                self.show_call(pid, call, model);
                self.changed = Some((*id, call.ended()));
            }
            _ => {}
        }
    }
}
