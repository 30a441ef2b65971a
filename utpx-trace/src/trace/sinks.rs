//! The outputs that are written entry by entry: `--record` and `--events`.
//!
//! A write error stops that one output, and the trace continues.

use std::io::ErrorKind;

use utpx_model::journal::{Aggregator, Listener};
use utpx_model::recorded::Entry;

use super::notice::Notice;
use crate::output::EventPrinter;
use crate::recorder::Recorder;

pub struct Sinks {
    recorder: Option<Recorder>,
    printer: Option<EventPrinter>,
    is_pipe_closed: bool,
}

impl Sinks {
    pub fn new(recorder: Option<Recorder>, printer: Option<EventPrinter>) -> Self {
        Self { recorder, printer, is_pipe_closed: false }
    }

    pub fn commit_recording(&mut self) {
        self.recorder.iter_mut().for_each(Recorder::commit);
    }

    pub fn mute_events(&mut self) {
        self.printer.iter_mut().for_each(EventPrinter::mute);
    }

    pub fn muted_calls(&self) -> u64 {
        self.printer.as_ref().map_or(0, EventPrinter::muted_calls)
    }

    /// Whether the reader of the events has gone.
    pub fn is_pipe_closed(&self) -> bool {
        self.is_pipe_closed
    }

    /// Returns the write errors since the last call.
    pub fn flush(&mut self) -> Vec<Notice> {
        let mut errors = Vec::new();
        if let Some(Err(error)) = self.recorder.as_mut().map(Recorder::flush) {
            errors.push(Notice::failure(format!(
                "cannot write the recording: {error}; it is readable up to here, and the trace continues"
            )));
        }
        match self.printer.as_mut().map(EventPrinter::flush) {
            Some(Err(error)) if error.kind() == ErrorKind::BrokenPipe => self.is_pipe_closed = true,
            Some(Err(error)) => errors.push(Notice::failure(format!(
                "cannot write the events: {error}; the trace continues"
            ))),
            _ => {}
        }
        errors
    }
}

impl Listener for Sinks {
    fn on_entry(&mut self, entry: &Entry, aggregator: &Aggregator) {
        self.recorder.on_entry(entry, aggregator);
        self.printer.on_entry(entry, aggregator);
    }
}
