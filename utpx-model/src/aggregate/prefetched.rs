//! The managed memory whose last prefetch was to a GPU.

use std::collections::BTreeMap;
use std::ops::Range;

const MAX_RANGES: usize = 1 << 16;

/// No two ranges overlap. What does not fit counts as not prefetched.
#[derive(Default)]
pub struct PrefetchedRanges {
    /// Each range's start and end.
    ranges: BTreeMap<u64, u64>,
    bytes: u64,
}

impl PrefetchedRanges {
    pub fn insert(&mut self, range: Range<u64>) {
        self.remove(range.clone());
        self.add(range);
    }

    pub fn remove(&mut self, range: Range<u64>) {
        let before = self.ranges.range(..range.start).next_back();
        let first = before.filter(|(_, end)| range.start < **end).map_or(range.start, |it| *it.0);
        let touched: Vec<_> = self.ranges.extract_if(first..range.end, |_, _| true).collect();
        for (start, end) in touched {
            self.bytes -= end - start;
            self.add(start..range.start);
            self.add(range.end..end);
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    fn add(&mut self, range: Range<u64>) {
        if !range.is_empty() && self.ranges.len() < MAX_RANGES {
            self.ranges.insert(range.start, range.end);
            self.bytes += range.end - range.start;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_counts_once_however_the_ranges_overlap() {
        let mut ranges = PrefetchedRanges::default();
        [10..20, 10..20, 15..30, 12..13, 40..50, 45..45]
            .into_iter()
            .for_each(|it| ranges.insert(it));
        assert_eq!(ranges.bytes(), 30);
        ranges.remove(11..45);
        assert_eq!(ranges.bytes(), 6);
        ranges.remove(0..u64::MAX);
        assert_eq!(ranges.bytes(), 0);
    }
}
