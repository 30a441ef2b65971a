//! The log of decisions, on stderr.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use serde::Serialize;

use super::program::Program;
use crate::cli::Format;
use crate::{failure, text};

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
    counts: Mutex<BTreeMap<Action, u64>>,
}

impl Log {
    pub fn new(format: Format) -> Self {
        Self { format, counts: Mutex::new(Action::ALL.map(|action| (action, 0)).into()) }
    }

    pub fn counts(&self) -> BTreeMap<Action, u64> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn decision(&self, decision: &Decision) {
        let Decision { action, pid, program, reason, evidence } = *decision;
        *self.counts.lock().unwrap_or_else(PoisonError::into_inner).entry(action).or_default() += 1;
        if let Format::Json = self.format {
            return print_json(decision);
        }
        let script = program.key.script.as_ref().map(|it| format!(" {it}")).unwrap_or_default();
        let evidence: String = evidence.iter().map(|line| format!(" [{line}]")).collect();
        let (action, Program { executable, key }) = (<&str>::from(action), program);
        failure::note(&format!(
            "{action}: pid {pid} ({executable}{script}, uid {}): {reason}{evidence}",
            key.uid
        ));
    }

    pub fn note(&self, message: &str) {
        match self.format {
            Format::Text => failure::note(message),
            Format::Json => print_json(&serde_json::json!({"note": text::one_line(message)})),
        }
    }
}

fn print_json(value: &impl Serialize) {
    let line = serde_json::to_string(value).unwrap_or_default() + "\n";
    let _ = io::stderr().write_all(line.as_bytes());
}
