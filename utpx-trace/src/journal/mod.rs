//! What a trace has to tell, as a series of [`Entry`]s, and the [`Ledger`] that adds them up.
//!
//! Entries hold all that the report needs, so a recording of them gives the same report later.

mod account;
mod entry;
mod ledger;
mod shortage;

pub use entry::{Beginning, Entry, Facts, ProcessId, Scope, TraceMissed, VendorName};
pub use ledger::{Alert, Ledger};
pub use shortage::{Holder, Shortage};

/// Something that wants every entry.
pub trait Listener {
    /// `ledger` has all the entries before this one.
    fn hear(&mut self, entry: &Entry, ledger: &Ledger);
}

/// Takes no notice.
impl Listener for () {
    fn hear(&mut self, _: &Entry, _: &Ledger) {}
}

impl<L: Listener> Listener for Option<L> {
    fn hear(&mut self, entry: &Entry, ledger: &Ledger) {
        if let Some(listener) = self {
            listener.hear(entry, ledger);
        }
    }
}

pub struct Journal<L> {
    pub ledger: Ledger,
    pub listener: L,
}

impl<L: Listener> Journal<L> {
    pub fn begin(beginning: Beginning, mut listener: L) -> Self {
        let ledger = Ledger::new(beginning.clone());
        listener.hear(&Entry::Began(beginning), &ledger);
        Self { ledger, listener }
    }

    pub fn post(&mut self, entry: Entry) {
        self.listener.hear(&entry, &self.ledger);
        self.ledger.apply(entry);
    }
}
