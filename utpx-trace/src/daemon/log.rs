//! The log of decisions, on stderr. Logging never waits for the reader: the threads that log also
//! hold programs' starts.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use serde::Serialize;
use utpx_model::text;
use utpx_model::units::counted;

use super::program::Program;
use super::spool::{Item, Spool};
use crate::failure;
use crate::options::Format;

/// What may wait for a slow reader: about ten thousand lines.
const MAX_WAITING_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub enum Action {
    Leave,
    WouldInject,
    InjectedAtStart,
    Injected,
    /// An injection was tried, and refused or failed.
    NotInjected,
    Ban,
}

impl Action {
    pub const ALL: [Self; 6] = [
        Self::Leave,
        Self::WouldInject,
        Self::InjectedAtStart,
        Self::Injected,
        Self::NotInjected,
        Self::Ban,
    ];
}

impl From<Action> for &str {
    fn from(action: Action) -> Self {
        match action {
            Action::Leave => "leave",
            Action::WouldInject => "would_inject",
            Action::InjectedAtStart => "injected_at_start",
            Action::Injected => "injected",
            Action::NotInjected => "not_injected",
            Action::Ban => "ban",
        }
    }
}

#[derive(Serialize)]
pub struct Decision<'a> {
    pub action: Action,
    pub pid: u32,
    #[serde(flatten)]
    pub program: &'a Program,
    pub reason: &'a str,
    pub evidence: &'a [String],
}

pub struct Log {
    format: Format,
    spool: Spool,
    counts: Mutex<BTreeMap<Action, u64>>,
}

impl Log {
    pub fn new(format: Format) -> io::Result<Self> {
        let spool = Spool::start(MAX_WAITING_BYTES, move |item| print(format, item))?;
        Ok(Self { format, spool, counts: Mutex::new(Action::ALL.map(|action| (action, 0)).into()) })
    }

    /// Whether a line has yet to be written.
    pub fn is_behind(&self) -> bool {
        self.spool.is_behind()
    }

    pub fn counts(&self) -> BTreeMap<Action, u64> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn decision(&self, decision: &Decision) {
        let Decision { action, pid, program, reason, evidence } = *decision;
        *self.counts.lock().unwrap_or_else(PoisonError::into_inner).entry(action).or_default() += 1;
        if let Format::Json = self.format {
            return self.spool.add(serde_json::to_string(decision).unwrap_or_default());
        }
        let script = program.key.script.as_ref().map(|it| format!(" {it}")).unwrap_or_default();
        let evidence: String = evidence.iter().map(|line| format!(" [{line}]")).collect();
        let (action, Program { executable, key }) = (<&str>::from(action), program);
        self.spool.add(format!(
            "{action}: pid {pid} ({executable}{script}, uid {}): {reason}{evidence}",
            key.uid
        ));
    }

    pub fn note(&self, message: &str) {
        self.spool.add(note_line(self.format, message));
    }
}

fn note_line(format: Format, message: &str) -> String {
    match format {
        Format::Text => message.into(),
        Format::Json => serde_json::json!({"note": text::one_line(message)}).to_string(),
    }
}

fn print(format: Format, item: Item) {
    let line = match item {
        Item::Line(line) => line,
        Item::Dropped(count) => {
            let message = format!(
                "the log lacks {} here, because stderr was not read in time; check its reader",
                counted(count, "line", "lines")
            );
            note_line(format, &message)
        }
    };
    match format {
        Format::Text => failure::note(&line),
        Format::Json => _ = io::stderr().write_all((line + "\n").as_bytes()),
    }
}
