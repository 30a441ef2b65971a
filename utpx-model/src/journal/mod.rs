//! What a trace has to tell, as a series of [`Entry`]s, and the [`Aggregator`] that adds them up.
//!
//! Entries hold all that the report needs, so a recording of them gives the same report later.

mod account;
mod ledger;
mod shortage;

use std::collections::VecDeque;
use std::rc::Rc;

pub use ledger::{Aggregator, Alert};

use crate::recorded::{Entry, TraceHeader};
use crate::report::ProcessReport;

/// Something that wants every entry.
pub trait Listener {
    /// `aggregator` has all the entries before this one.
    fn on_entry(&mut self, entry: &Entry, aggregator: &Aggregator);
}

/// Takes no notice.
impl Listener for () {
    fn on_entry(&mut self, _: &Entry, _: &Aggregator) {}
}

impl<L: Listener> Listener for Option<L> {
    fn on_entry(&mut self, entry: &Entry, aggregator: &Aggregator) {
        if let Some(listener) = self {
            listener.on_entry(entry, aggregator);
        }
    }
}

pub struct Journal<L> {
    aggregator: Aggregator,
    listener: L,
}

impl<L: Listener> Journal<L> {
    pub fn begin(header: TraceHeader, mut listener: L) -> Self {
        let aggregator = Aggregator::new(header.clone());
        listener.on_entry(&Entry::Header(header), &aggregator);
        Self { aggregator, listener }
    }

    pub fn append(&mut self, entry: Entry) {
        self.listener.on_entry(&entry, &self.aggregator);
        self.aggregator.apply(entry);
    }

    pub fn aggregator(&self) -> &Aggregator {
        &self.aggregator
    }

    pub fn listener(&self) -> &L {
        &self.listener
    }

    pub fn listener_mut(&mut self) -> &mut L {
        &mut self.listener
    }

    pub fn take_alerts(&mut self) -> Vec<Alert> {
        self.aggregator.take_alerts()
    }

    pub fn take_finished(&mut self) -> VecDeque<Rc<ProcessReport>> {
        self.aggregator.take_finished()
    }

    pub fn into_parts(self) -> (Aggregator, L) {
        (self.aggregator, self.listener)
    }
}
