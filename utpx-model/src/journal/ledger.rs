//! Adds up the entries. No I/O.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use super::account::{Account, Gaps};
use super::shortage;
use crate::aggregate;
use crate::recorded::{
    Call, Entry, Event, ProcessId, ProcessInfo, ReturnFault, TraceHeader, TraceMissed,
};
use crate::report::{ProcessReport, Report, SCHEMA, Shortage};
use crate::text::Raw;

/// A long trace of a busy machine keeps this many of the processes that have ended: the latest.
const MAX_DEPARTED: usize = 10_000;

const MAX_SHORTAGES: usize = 8;
/// A program may try again and again, or search for the largest size that fits.
const BETWEEN_ALERTS: u64 = 1_000_000_000;

/// How long a program may take to fill its managed memory before the first launch.
const AWAITED: u64 = 30_000_000_000;

/// What the user is told at once.
pub enum Alert {
    Shortage(Shortage),
    ReturnFault { pid: u32, name: Raw, fault: ReturnFault },
}

pub struct Aggregator {
    header: TraceHeader,
    now: u64,
    missed: TraceMissed,
    gaps: Gaps,
    accounts: BTreeMap<ProcessId, Account>,
    departed: VecDeque<Rc<ProcessReport>>,
    omitted: u64,
    alerts: Vec<Alert>,
}

impl Aggregator {
    pub fn new(header: TraceHeader) -> Self {
        let (missed, gaps, accounts, departed, alerts) = Default::default();
        Self { header, now: 0, missed, gaps, accounts, departed, omitted: 0, alerts }
    }

    pub fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::ProcessInfo(id, facts) => self.accounts.entry(id).or_default().describe(*facts),
            Entry::Event(id, event) => {
                if let Event::Call(call) = &event {
                    self.note_call(id, call);
                }
                if let Some(account) = self.accounts.get_mut(&id) {
                    if let Event::ReturnFault(fault) = event
                        && account.model.is_new(&fault)
                    {
                        let ProcessInfo { pid, ref name, .. } = account.facts;
                        self.alerts.push(Alert::ReturnFault { pid, name: name.clone(), fault });
                    }
                    account.model.apply(event);
                }
            }
            Entry::Counters(id, counters) => {
                if let Some(account) = self.accounts.get_mut(&id) {
                    account.counters = counters;
                }
            }
            Entry::AgentStatus(id, status) => {
                if let Some(account) = self.accounts.get_mut(&id) {
                    account.agent = Some(*status);
                }
            }
            Entry::ProcessEnd { process, exited } => {
                let Some(account) = self.accounts.remove(&process) else { return };
                if self.departed.len() == MAX_DEPARTED {
                    self.departed.pop_front();
                    self.omitted += 1;
                }
                let report = account.report(process, exited, &self.header, self.gaps, self.now);
                self.departed.push_back(report.into());
            }
            Entry::Progress { time, missed } => {
                let foreign_calls = missed.foreign_calls;
                if foreign_calls != self.missed.foreign_calls {
                    self.gaps.foreign_call = Some(time);
                }
                if missed != (TraceMissed { foreign_calls, ..self.missed }) {
                    self.gaps.other = Some(time);
                }
                (self.now, self.missed) = (time, missed);
            }
            Entry::Header(_) | Entry::End => {}
        }
    }

    pub fn header(&self) -> &TraceHeader {
        &self.header
    }

    /// A process that has not left.
    pub fn process(&self, id: ProcessId) -> Option<(&ProcessInfo, &aggregate::Process)> {
        self.accounts.get(&id).map(|account| (&account.facts, &account.model))
    }

    /// Those that the user has not been told of.
    pub fn take_alerts(&mut self) -> Vec<Alert> {
        std::mem::take(&mut self.alerts)
    }

    /// Takes the processes that have left out of the report.
    pub fn take_finished(&mut self) -> VecDeque<Rc<ProcessReport>> {
        std::mem::take(&mut self.departed)
    }

    /// Whether a process has lately allocated managed memory, and is not known to have launched since.
    pub fn awaits_launch(&self) -> bool {
        self.accounts.values().any(|account| {
            account.model.managed_since().is_some_and(|(time, launches)| {
                self.now.saturating_sub(time) < AWAITED && account.counters.launches <= launches
            })
        })
    }

    /// Each process's counts are those of its last [`Entry::Counters`].
    pub fn report(&self) -> Report {
        let current = |(&id, account): (_, &Account)| {
            Rc::new(account.report(id, false, &self.header, self.gaps, self.now))
        };
        let mut processes: Vec<_> =
            self.departed.iter().cloned().chain(self.accounts.iter().map(current)).collect();
        processes.sort_by_key(|process| process.id);
        Report {
            schema: SCHEMA,
            started_unix_seconds: (self.header.unix_nanoseconds / 1_000_000) as f64 / 1e3,
            duration_seconds: (self.now / 1_000_000) as f64 / 1e3,
            missed: self.missed,
            omitted_processes: self.omitted,
            recording: None,
            processes,
        }
    }

    fn note_call(&mut self, id: ProcessId, call: &Call) {
        let is_due = |account: &Account| {
            account
                .last_alert
                .is_none_or(|last| call.entered.saturating_sub(last) >= BETWEEN_ALERTS)
        };
        let failed = self.accounts.get(&id).filter(|account| is_due(account));
        let shortage = failed.and_then(|it| shortage::of(call, it, self.accounts.values()));
        let Some(account) = self.accounts.get_mut(&id) else { return };
        if self.header.stacks.covers(&call.function) {
            account.model.count_stack(call);
        }
        if let Some(shortage) = shortage {
            account.last_alert = Some(call.entered);
            if account.shortages.len() < MAX_SHORTAGES {
                account.shortages.push(shortage.clone());
            }
            self.alerts.push(Alert::Shortage(shortage));
        }
    }
}
