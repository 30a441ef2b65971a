//! A timeline in the Trace Event format, which Perfetto opens: a slice for each call on its
//! thread's track, and a counter of each process's live memory.

use std::collections::HashMap;
use std::io::{self, Write};

use serde_json::{Value, json};
use utpx_model::aggregate::ProcessState;
use utpx_model::journal::{Aggregator, Listener};
use utpx_model::recorded::{Action, Call, Entry, Event, ProcessId, ProcessInfo};
use utpx_model::text;

use super::call::fields;
use super::tables;

const MAX_NAME_CHARS: usize = 200;

/// Above `pid_max`. A process that reuses an earlier one's pid is numbered from here.
const FIRST_SPARE_PID: u64 = 1 << 22;

pub struct Timeline<W> {
    out: W,
    result: io::Result<()>,
    is_empty: bool,
    owners: HashMap<u32, ProcessId>,
    /// The process whose last call may have changed its memory, and when.
    changed: Option<(ProcessId, u64)>,
    written_bytes: HashMap<ProcessId, u64>,
}

impl<W: Write> Timeline<W> {
    pub fn new(mut out: W) -> Self {
        let result = out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#);
        let (owners, written_bytes) = Default::default();
        Self { out, result, is_empty: true, owners, changed: None, written_bytes }
    }

    pub fn finish(mut self, aggregator: &Aggregator) -> io::Result<()> {
        self.write_memory_counter(aggregator);
        self.result?;
        self.out.write_all(b"\n]}\n")?;
        self.out.flush()
    }

    fn pid(&mut self, id: ProcessId, info: &ProcessInfo) -> u64 {
        let owner = *self.owners.entry(info.pid).or_insert(id);
        if owner == id { info.pid.into() } else { FIRST_SPARE_PID.saturating_add(id) }
    }

    fn write_call(&mut self, pid: u64, call: &Call, process: &ProcessState) {
        let kernel = process.kernel_of(call);
        let name = match (&kernel, call.action) {
            (Some(kernel), Action::Launch { .. }) => text::cut(kernel, MAX_NAME_CHARS),
            _ => tables::function(call.function.0.name),
        };
        let (mut details, results) = fields(call, kernel);
        details.extend(results);
        details.push_text("function", call.function.0.name);
        let mut details = json!(details);
        details["status"] = json!(call.status);
        let frames = process.stack_of(call).map(tables::frames).unwrap_or_default();
        if !frames.is_empty() {
            details["stack"] = frames.iter().map(|frame| frame.trim_start()).collect();
        }
        self.write(&json!({
            "ph": "X", "name": name, "cat": call.function.kind.map(|kind| kind.name()),
            "pid": pid, "tid": call.thread,
            "ts": call.entered as f64 / 1e3, "dur": call.nanoseconds as f64 / 1e3, "args": details,
        }));
    }

    /// A call's effect reaches the aggregator only after its listeners, so this runs on the next
    /// entry.
    fn write_memory_counter(&mut self, aggregator: &Aggregator) {
        let Some((id, time)) = self.changed.take() else { return };
        let Some((info, process)) = aggregator.process(id) else { return };
        let bytes = process.live_bytes();
        if self.written_bytes.insert(id, bytes).unwrap_or(0) != bytes {
            let pid = self.pid(id, info);
            self.write(&json!({
                "ph": "C", "name": "GPU memory", "pid": pid, "ts": time as f64 / 1e3,
                "args": {"live bytes": bytes},
            }));
        }
    }

    fn write(&mut self, event: &Value) {
        let comma = if std::mem::take(&mut self.is_empty) { "" } else { "," };
        if self.result.is_ok() {
            self.result = write!(self.out, "{comma}\n{event}");
        }
    }
}

impl<W: Write> Listener for Timeline<W> {
    fn on_entry(&mut self, entry: &Entry, aggregator: &Aggregator) {
        self.write_memory_counter(aggregator);
        match entry {
            Entry::ProcessInfo(id, info) => {
                let (pid, name) = (self.pid(*id, info), &info.name);
                self.write(
                    &json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}),
                );
            }
            Entry::Event(id, Event::Call(call)) => {
                let Some((info, process)) = aggregator.process(*id) else { return };
                let pid = self.pid(*id, info);
                self.write_call(pid, call, process);
                self.changed = Some((*id, call.ended()));
            }
            _ => {}
        }
    }
}
