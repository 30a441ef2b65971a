//! The placement policy: whether a segment is better off on the device or demoted to the host.
//!
//! It is pure. `ops` feeds it observations and carries out its decisions, and coherence holds
//! whatever it decides. A demotion that correctness demands is not its business.

mod atomics;
pub mod search;
mod thrash;

use std::collections::{BTreeMap, BTreeSet};

use self::atomics::Writers;
use self::search::SearchBudget;
pub use self::thrash::FaultDelay;
use self::thrash::ThrashDetector;
use crate::addr::{HostAddr, Span};
use crate::heap::{Backing, Segment};
use crate::reason::Reason;

/// Observations are kept by the start of a segment, while that has device pages in use.
#[derive(Default)]
pub struct Policy {
    thrash: BTreeMap<HostAddr, ThrashDetector>,
    writers: BTreeMap<HostAddr, Writers>,
    search: SearchBudget,
    reasons_seen: BTreeSet<Reason>,
}

/// A fault on a page that another thread's work has closed, before it is served.
#[derive(Clone, Copy)]
pub struct Contention {
    pub block: Span,
    pub writes: bool,
    /// Whether the GPU is busy, so that the fault has to wait.
    pub stalled: bool,
}

impl Policy {
    /// On a device without host atomics: whether the fault may count towards a demotion.
    pub fn rules_out_atomics(
        &mut self,
        segment: Segment,
        fault: Contention,
        is_atomic: impl FnOnce() -> bool,
    ) -> bool {
        let key = segment.span.start;
        (fault.stalled || self.writers.contains_key(&key))
            && self.writers.entry(key).or_default().observe(fault, is_atomic)
    }

    /// The block whose next download is to be compared with what the host had, for `note_changed`.
    pub fn take_sample(&mut self, segment: Segment) -> Option<Span> {
        self.writers.get_mut(&segment.span.start)?.take_sample()
    }

    /// Kernels have changed the sampled `block`.
    pub fn note_changed(&mut self, segment: Segment, block: Span) {
        self.writers.entry(segment.span.start).and_modify(|writers| writers.note_changed(block));
    }

    pub fn note_fetched(&mut self, segment: Segment, bytes: u64) {
        self.thrash.entry(segment.span.start).and_modify(|detector| detector.note_fetched(bytes));
    }

    /// Whether a segment with `bytes` of allocations should be demoted, after a contended fault.
    pub fn is_thrashing(&mut self, segment: Segment, bytes: u64, delay: FaultDelay) -> bool {
        self.thrash.entry(segment.span.start).or_default().observe(delay, bytes)
    }

    /// Whether both sides may update some segment atomically, on a device without host atomics.
    pub fn suspects_atomics(&self) -> bool {
        self.writers.values().any(Writers::may_be_atomic)
    }

    #[inline]
    pub fn search_budget(&self) -> &SearchBudget {
        &self.search
    }

    pub fn forget(&mut self, segment: Segment) {
        self.thrash.remove(&segment.span.start);
        self.writers.remove(&segment.span.start);
    }

    /// Records a demotion. Returns whether it is the first for its reason.
    pub fn note_demotion(&mut self, reason: Reason) -> bool {
        self.reasons_seen.insert(reason)
    }
}

/// The segment to give up its device pages so that `needed` bytes can be had, or `None` if all of
/// them together have fewer. Pages that are not in use yet go first, and larger before smaller.
pub fn eviction_victim(segments: impl Iterator<Item = Segment>, needed: u64) -> Option<Segment> {
    let holders: Vec<_> = segments.filter_map(|it| Some((it, it.device_pages()?.len))).collect();
    let total: u64 = holders.iter().map(|(_, len)| len).sum();
    let is_unused = |segment: &Segment| matches!(segment.backing, Backing::Reserved(_));
    let victim = holders.into_iter().max_by_key(|(segment, len)| (is_unused(segment), *len));
    victim.filter(|_| total >= needed).map(|(segment, _)| segment)
}
