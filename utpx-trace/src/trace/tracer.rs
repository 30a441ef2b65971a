//! A session, with all that the user asked to see of it while it runs.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use utpx_collect::session::{Reach, Session, TICK};
use utpx_model::journal::{Aggregator, Listener};
use utpx_model::recorded::Entry;

use super::TraceArgs;
use super::outlet::Outlet;
use super::remedy::Remedy;
use super::signals::Interrupts;
use crate::destination::{self, Destination};
use crate::failure;
use crate::options::Format;
use crate::output::{self, Printer};
use crate::recorder::Recorder;
use crate::user::User;
use crate::view::View;

/// How often the kernel's counts are read for a recording or a verdict, unless there is a live view.
const BETWEEN_COUNTS: Duration = Duration::from_secs(1);

pub struct Outputs {
    recorder: Option<Recorder>,
    printer: Option<Printer>,
}

impl Listener for Outputs {
    fn on_entry(&mut self, entry: &Entry, aggregator: &Aggregator) {
        self.recorder.on_entry(entry, aggregator);
        self.printer.on_entry(entry, aggregator);
    }
}

pub struct Tracer<'a> {
    /// First, so that the terminal is put right before the probes come out.
    view: Option<View>,
    pub session: Session<Outputs>,
    pub remedy: Option<Remedy>,
    notes: Vec<String>,
    args: &'a TraceArgs,
    destination: Option<Destination>,
    counted: Instant,
    /// Something that was asked for could not be done.
    has_failed: bool,
    /// The user, or whoever reads the output, wants no more.
    pub is_dismissed: bool,
}

/// The files that a trace writes, opened before anything starts.
pub struct Files {
    /// `None` is the trace's own stream.
    destination: Option<Destination>,
    recording: Option<std::fs::File>,
}

impl Files {
    pub fn open(args: &TraceArgs, user: Option<&User>) -> Result<Self> {
        // It holds other users' command lines and addresses.
        let create = |path| destination::create(path, "--record", 0o600, user);
        if args.record.as_ref().is_some_and(|path| path.as_os_str() == "-") {
            return Err(failure::usage("--record needs a file or a named pipe, not -".into()));
        }
        let recording = args.record.as_deref().map(create).transpose()?;
        Ok(Self {
            destination: args
                .output
                .as_deref()
                .map(|path| Destination::at(path, user))
                .transpose()?,
            recording,
        })
    }
}

/// A command's stdout is its own.
fn stream(
    args: &TraceArgs,
    interrupts: &Interrupts,
    is_patient: bool,
) -> io::Result<Box<dyn Write>> {
    let outlet = match args.command.is_empty() {
        true => Outlet::new(io::stdout().as_fd(), interrupts, is_patient),
        false => Outlet::new(io::stderr().as_fd(), interrupts, is_patient),
    };
    Ok(Box::new(outlet?))
}

impl<'a> Tracer<'a> {
    pub fn new(
        reach: Reach,
        args: &'a TraceArgs,
        files: Files,
        interrupts: &Interrupts,
    ) -> Result<Self> {
        let Files { destination, recording } = files;
        let printer = |kinds| {
            stream(args, interrupts, false).map(|out| Printer::new(out, kinds, args.format))
        };
        let outputs = Outputs {
            recorder: recording.map(Recorder::new),
            printer: args.events.map(printer).transpose()?,
        };
        let destination = destination
            .map_or_else(|| stream(args, interrupts, true).map(Destination::Stream), Ok)?;
        let mut session = Session::new(reach, args.probe_options(), outputs)?;
        session.hurry_on(interrupts.as_fd())?;
        let (destination, counted) = (Some(destination), Instant::now());
        Ok(Self {
            view: None,
            session,
            remedy: None,
            notes: Vec::new(),
            args,
            destination,
            counted,
            has_failed: false,
            is_dismissed: false,
        })
    }

    /// Says that the probes are in, and starts the live view if there is to be one.
    pub fn announce(&mut self, what: &str) {
        self.session.journal.listener_mut().recorder.iter_mut().for_each(Recorder::commit);
        self.deliver();
        failure::note(&format!("tracing {what}; Ctrl-C prints the report"));
        let TraceArgs { quiet, events, format, .. } = *self.args;
        if !quiet && events.is_none() && matches!(format, Format::Text) {
            self.view = Some(View::open(what, self.session.journal.aggregator().report()));
        }
    }

    pub fn step(&mut self, interrupts: &Interrupts) -> Result<()> {
        self.session.step(interrupts.as_fd(), TICK, TICK)?;
        let shown = self.view.as_ref().map(|_| self.args.interval);
        let needed = (self.args.record.is_some() || self.args.inject).then_some(BETWEEN_COUNTS);
        if shown.or(needed).is_some_and(|interval| self.counted.elapsed() >= interval) {
            self.counted = Instant::now();
            self.session.count()?;
            let aggregator = self.session.journal.aggregator();
            let said =
                self.remedy.as_mut().and_then(|remedy| remedy.consider(&aggregator.report()));
            self.hear(said);
            if let Some(view) = &mut self.view {
                view.update(self.session.journal.aggregator().report());
            }
        }
        self.deliver();
        self.is_dismissed |= self.view.as_mut().is_some_and(|view| !view.serve());
        Ok(())
    }

    /// Ends the trace, and writes the report if one `is_wanted`. Returns the tracer's own exit
    /// status.
    pub fn finish(&mut self, is_interrupted: bool, is_wanted: bool) -> Result<u8> {
        self.view = None;
        let is_slow = if self.args.command.is_empty() {
            io::stdout().is_terminal()
        } else {
            io::stderr().is_terminal()
        };
        if let Some(printer) = self.session.journal.listener_mut().printer.as_mut() {
            // A terminal could take many seconds over a full buffer.
            printer.unshown = (is_interrupted && is_slow).then_some(0);
        }
        let said = self.remedy.as_mut().and_then(Remedy::finish);
        self.hear(said);
        self.session.finish(is_interrupted)?;
        let recorder = self.session.journal.listener_mut().recorder.as_mut();
        recorder.filter(|_| is_wanted).into_iter().for_each(Recorder::commit);
        self.deliver();
        let printer = self.session.journal.listener().printer.as_ref();
        if let Some(unshown @ 1..) = printer.and_then(|printer| printer.unshown) {
            failure::note(&format!("the last {unshown} calls are counted, but not shown"));
        }
        if let Some(destination) = self.destination.take().filter(|_| is_wanted) {
            let report = self.session.journal.aggregator().report();
            if let Err(error) =
                destination.begin().and_then(|it| output::write(&report, self.args.format, it))
            {
                return Ok(failure::report(&error));
            }
        }
        Ok(if self.has_failed { failure::OWN_FAILURE } else { 0 })
    }

    fn hear(&mut self, said: Option<(String, bool)>) {
        if let Some((note, is_failure)) = said {
            self.notes.push(note);
            self.has_failed |= is_failure;
        }
    }

    /// Writes out what has gathered.
    fn deliver(&mut self) {
        let mut notes = [self.session.take_notes(), std::mem::take(&mut self.notes)].concat();
        let journal = &mut self.session.journal;
        if let Some(Err(error)) = journal.listener_mut().recorder.as_mut().map(Recorder::flush) {
            notes.push(format!(
                "cannot write the recording: {error}; it opens up to here, and the trace goes on"
            ));
            self.has_failed = true;
        }
        match journal.listener_mut().printer.as_mut().map(Printer::flush) {
            Some(Err(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.is_dismissed = true
            }
            Some(Err(error)) => {
                notes.push(format!("cannot write the events: {error}; the trace goes on"));
                self.has_failed = true;
            }
            _ => {}
        }
        notes.extend(journal.take_alerts().iter().flat_map(output::alerts::lines));
        match &mut self.view {
            Some(view) => view.tell(notes),
            None => notes.iter().for_each(|note| failure::note(note)),
        }
    }
}
