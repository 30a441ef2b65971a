//! A best-fit allocator of address ranges.

use std::collections::BTreeSet;

use crate::addr::{HostAddr, Span};
use crate::spans::SpanSet;

#[derive(Debug, Default)]
pub struct FreeList {
    spans: SpanSet,
    /// The runs of `spans` again, by length and then address.
    by_len: BTreeSet<(u64, HostAddr)>,
}

impl FreeList {
    pub fn take(&mut self, len: u64) -> Option<Span> {
        let &(_, start) = self.by_len.range((len, HostAddr(0))..).next()?;
        let span = Span::at(start, len);
        self.withdraw(span);
        Some(span)
    }

    pub fn give(&mut self, span: Span) {
        self.change(span, SpanSet::insert);
    }

    /// Stops offering whatever is free within `span`.
    pub fn withdraw(&mut self, span: Span) {
        self.change(span, SpanSet::remove);
    }

    fn change(&mut self, span: Span, change: fn(&mut SpanSet, Span)) {
        for key in self.runs_touching(span) {
            self.by_len.remove(&key);
        }
        change(&mut self.spans, span);
        self.by_len.extend(self.runs_touching(span));
    }

    fn runs_touching(&self, span: Span) -> Vec<(u64, HostAddr)> {
        let around = Span { start: HostAddr(span.start.0.saturating_sub(1)), end: span.end + 1 };
        let runs = self.spans.within(around).filter_map(|part| self.spans.run_at(part.start));
        runs.map(|run| (run.len(), run.start)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_hole_is_used_and_neighbours_merge_again() {
        let mut list = FreeList::default();
        list.give(Span::at(HostAddr(100), 100));
        let [a, b, c, d] = [30, 10, 20, 40].map(|len| list.take(len).unwrap());
        assert_eq!(list.take(1), None);
        list.give(a);
        list.give(c);
        assert_eq!(list.take(31), None);
        assert_eq!(list.take(20), Some(c));
        [c, d, b].into_iter().for_each(|span| list.give(span));
        assert_eq!(list.take(100), Some(Span::at(HostAddr(100), 100)));
    }
}
