//! `--events`: a line for each call, as it returns.

use std::io::{self, BufWriter, Write};

use serde::Serialize;
use utpx_model::journal::{Aggregator, Listener};
use utpx_model::recorded::Raw;
use utpx_model::recorded::{Call, Entry, Event, Function, Kinds, ProcessInfo};
use utpx_model::report::Stack;
use utpx_model::{aggregate, units};

use super::call::{Fields, fields};
use super::tables;
use crate::options::Format;

/// After an error it prints nothing more.
pub struct Printer {
    out: BufWriter<Box<dyn Write>>,
    kinds: Kinds,
    format: Format,
    state: io::Result<()>,
    /// Once it is muted, how many calls it has left out.
    pub unshown: Option<u64>,
}

#[derive(Serialize)]
struct Line<'a> {
    at_seconds: f64,
    pid: u32,
    thread: u32,
    name: &'a Raw,
    kind: Option<&'static str>,
    function: Function,
    arguments: Fields,
    status: Option<i32>,
    results: Fields,
    seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stack: Option<&'a Stack>,
}

impl Printer {
    pub fn new(out: Box<dyn Write>, kinds: Kinds, format: Format) -> Self {
        Self {
            out: BufWriter::with_capacity(64 << 10, out),
            kinds,
            format,
            state: Ok(()),
            unshown: None,
        }
    }

    /// An error is returned once.
    pub fn flush(&mut self) -> io::Result<()> {
        let state = std::mem::replace(&mut self.state, Ok(()));
        let state =
            state.and_then(|()| if self.kinds == Kinds::NONE { Ok(()) } else { self.out.flush() });
        state.inspect_err(|_| self.kinds = Kinds::NONE)
    }

    fn print(&mut self, line: &Line) -> io::Result<()> {
        if let Format::Json = self.format {
            serde_json::to_writer(&mut self.out, line)?;
            return writeln!(self.out);
        }
        let Line { at_seconds, pid, thread, name, function, arguments, results, .. } = line;
        let function = tables::function(function.0.name);
        write!(self.out, "{at_seconds:.6} {name}[{pid}/{thread}] {function}({arguments}) = ")?;
        match line.status.zip(line.seconds) {
            Some((status, seconds)) => {
                let failed =
                    if aggregate::is_failure(&line.function, status) { " FAILED" } else { "" };
                let comma = if results.0.is_empty() { "" } else { ", " };
                writeln!(
                    self.out,
                    "{status}{failed}{comma}{results} <{}>",
                    units::seconds(seconds)
                )?;
            }
            None => writeln!(self.out, "?")?,
        }
        line.stack
            .into_iter()
            .flat_map(tables::frames)
            .try_for_each(|it| writeln!(self.out, "{it}"))
    }
}

impl Listener for Printer {
    fn on_entry(&mut self, entry: &Entry, aggregator: &Aggregator) {
        if let Entry::Event(id, Event::Call(call)) = entry
            && self.kinds.covers(&call.function)
            && self.state.is_ok()
            && let Some((facts, model)) = aggregator.process(*id)
        {
            if let Some(unshown) = &mut self.unshown {
                return *unshown += 1;
            }
            let has_stack = aggregator.header().stacks.covers(&call.function);
            self.state = self.print(&line(call, facts, model, has_stack));
        }
    }
}

fn line<'a>(
    call: &Call,
    facts: &'a ProcessInfo,
    model: &'a aggregate::ProcessState,
    has_stack: bool,
) -> Line<'a> {
    let (arguments, results) = fields(call, model.kernel_of(call));
    Line {
        at_seconds: units::to_seconds(call.entered),
        pid: facts.pid,
        thread: call.thread,
        name: &facts.name,
        kind: call.function.kind.map(|kind| kind.name()),
        function: call.function,
        arguments,
        status: call.status,
        results,
        seconds: call.status.map(|_| units::to_seconds(call.nanoseconds)),
        stack: model.stack_of(call).filter(|_| has_stack),
    }
}
