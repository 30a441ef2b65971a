//! A set of addresses, kept as maximal runs.

use std::collections::BTreeMap;

use crate::addr::{HostAddr, Span};

/// Each run's start and end. Runs neither overlap nor touch.
#[derive(Debug, Default)]
pub struct SpanSet(BTreeMap<HostAddr, HostAddr>);

impl SpanSet {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn run_count(&self) -> usize {
        self.0.len()
    }

    pub fn runs(&self) -> impl Iterator<Item = Span> {
        self.0.iter().map(to_span)
    }

    pub fn run_at(&self, addr: HostAddr) -> Option<Span> {
        self.0.range(..=addr).next_back().map(to_span).filter(|run| run.contains(addr))
    }

    /// The parts of the runs that lie within `bounds`.
    pub fn within(&self, bounds: Span) -> impl Iterator<Item = Span> {
        let first = self.run_at(bounds.start).map_or(bounds.start, |run| run.start);
        let runs = self.0.range(first..bounds.end).map(to_span);
        runs.map(move |run| run.clip(bounds)).filter(|run| !run.is_empty())
    }

    pub fn overlaps(&self, span: Span) -> bool {
        self.within(span).next().is_some()
    }

    pub fn covers(&self, span: Span) -> bool {
        self.run_at(span.start).is_some_and(|run| run.covers(span))
    }

    /// `span` and the runs that touch it.
    pub fn joined_with(&self, span: Span) -> Span {
        let start = self.run_at(HostAddr(span.start.0 - 1)).map_or(span.start, |run| run.start);
        Span { start, end: self.run_at(span.end).map_or(span.end, |run| run.end) }
    }

    /// The longest span within `bounds` that holds `addr`, which is not in the set, and nothing
    /// that is.
    pub fn gap_at(&self, addr: HostAddr, bounds: Span) -> Span {
        let start = self.0.range(..=addr).next_back().map_or(bounds.start, |(_, end)| *end);
        let end = self.0.range(addr..).next().map_or(bounds.end, |(start, _)| *start);
        Span { start, end }.clip(bounds)
    }

    /// The parts of `bounds` that are not in the set.
    pub fn gaps(&self, bounds: Span) -> Vec<Span> {
        let mut gaps = Vec::new();
        let mut start = bounds.start;
        for run in self.within(bounds).chain([Span::at(bounds.end, 0)]) {
            if start < run.start {
                gaps.push(Span { start, end: run.start });
            }
            start = run.end;
        }
        gaps
    }

    pub fn set(&mut self, span: Span, is_member: bool) {
        if is_member { self.insert(span) } else { self.remove(span) }
    }

    pub fn insert(&mut self, mut span: Span) {
        if span.is_empty() {
            return;
        }
        while let Some(run) = self.0.range(..=span.end).next_back().map(to_span)
            && run.end >= span.start
        {
            self.0.remove(&run.start);
            span = Span { start: span.start.min(run.start), end: span.end.max(run.end) };
        }
        self.0.insert(span.start, span.end);
    }

    pub fn remove(&mut self, span: Span) {
        while let Some(run) = self.0.range(..span.end).next_back().map(to_span)
            && run.overlaps(span)
        {
            self.0.remove(&run.start);
            if run.start < span.start {
                self.0.insert(run.start, span.start);
            }
            if span.end < run.end {
                self.0.insert(span.end, run.end);
            }
        }
    }
}

fn to_span((&start, &end): (&HostAddr, &HostAddr)) -> Span {
    Span { start, end }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::Random;

    #[test]
    fn it_agrees_with_an_array_of_flags() {
        const LEN: u64 = 48;
        let all = Span::at(HostAddr(0), LEN);
        let addresses = |spans: Vec<Span>| -> Vec<u64> {
            spans.iter().flat_map(|span| span.start.0..span.end.0).collect()
        };
        let (mut set, mut flags) = (SpanSet::default(), [false; LEN as usize]);
        let mut random = Random(1);
        for _ in 0..5000 {
            let (span, insert) = (random.span(all), random.below(2) == 0);
            if insert {
                set.insert(span)
            } else {
                set.remove(span)
            }
            flags[span.start.0 as usize..span.end.0 as usize].fill(insert);

            let bounds = random.span(all);
            let (inside, outside): (Vec<u64>, Vec<u64>) =
                (bounds.start.0..bounds.end.0).partition(|addr| flags[*addr as usize]);
            assert_eq!(addresses(set.within(bounds).collect()), inside);
            assert_eq!(addresses(set.gaps(bounds)), outside);
            for gap in set.gaps(bounds) {
                assert_eq!(set.gap_at(HostAddr(gap.end.0 - 1), bounds), gap);
            }
            assert!(set.runs().zip(set.runs().skip(1)).all(|(a, b)| a.end < b.start));
        }
    }
}
