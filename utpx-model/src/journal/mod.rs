//! The journal: the one path by which a trace's entries reach a [`Listener`] and the
//! [`Aggregator`].
//!
//! Entries hold everything that the report needs, so a replay gives the same report as the live
//! trace.

mod aggregator;
mod out_of_memory;
mod process;

use std::collections::VecDeque;
use std::rc::Rc;

pub use aggregator::Aggregator;

use crate::recorded::{Entry, TraceHeader};
use crate::report::{Alert, ProcessReport};

/// Receives every entry, in order.
pub trait Listener {
    /// `aggregator` reflects all the entries before this one.
    fn on_entry(&mut self, entry: &Entry, aggregator: &Aggregator);
}

/// Ignores every entry.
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
