//! What the program has changed about the mappings of its managed memory, beyond their protection.

use crate::addr::Span;
use crate::spans::SpanSet;

#[derive(Default)]
pub struct Overrides {
    /// Where the program has put mappings of its own, in demoted segments.
    remapped: SpanSet,
    /// `MADV_WIPEONFORK`.
    wiped_on_fork: SpanSet,
}

impl Overrides {
    pub fn set_remapped(&mut self, span: Span, is_remapped: bool) {
        self.remapped.set(span, is_remapped);
    }

    pub fn set_wiped_on_fork(&mut self, span: Span, is_wiped: bool) {
        self.wiped_on_fork.set(span, is_wiped);
    }

    pub fn remapped(&self, span: Span) -> Vec<Span> {
        self.remapped.within(span).collect()
    }

    /// The parts of `span` that are still the arena's own pages.
    pub fn not_remapped(&self, span: Span) -> Vec<Span> {
        self.remapped.gaps(span)
    }

    /// The parts of `span` whose contents a forked child inherits.
    pub fn inherited(&self, span: Span) -> Vec<Span> {
        self.wiped_on_fork.gaps(span)
    }
}
