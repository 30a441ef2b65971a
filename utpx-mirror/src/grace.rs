//! Fairness between a thread that faults and one that submits GPU work.

use std::time::{Duration, Instant};

/// How long a thread gets to use the page that it faulted on before another thread's work closes
/// it again. Without this, a thread that launches without pause would starve it.
pub const GRACE_PERIOD: Duration = Duration::from_micros(200);
/// The most that work waits for threads that keep faulting.
pub const MAX_YIELD: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Grace {
    /// The thread whose fault was served last, and when.
    last_fault: Option<(u32, Instant)>,
    /// The thread whose work last had pages closed for it.
    last_submitter: u32,
}

impl Grace {
    pub fn note_fault(&mut self, thread: u32) {
        self.last_fault = Some((thread, Instant::now()));
    }

    pub fn note_work(&mut self, thread: u32) {
        self.last_submitter = thread;
    }

    /// Whether `submitter` should leave another thread more time before closing pages.
    pub fn must_yield(&self, submitter: u32) -> bool {
        self.last_fault
            .is_some_and(|(thread, at)| thread != submitter && at.elapsed() < GRACE_PERIOD)
    }

    /// Whether a fault of `thread` is due to another thread's work.
    pub fn closed_by_another(&self, thread: u32) -> bool {
        self.last_submitter != thread
    }
}
