//! A fast test for 64-bit words that point into either of two address ranges.

use crate::addr::{HostAddr, Span};

/// Two ranges of addresses; either may be empty.
#[derive(Clone, Copy, Debug)]
pub struct AddressFilter(pub Span, pub Span);

impl AddressFilter {
    pub fn contains(self, word: u64) -> bool {
        self.0.contains(HostAddr(word)) || self.1.contains(HostAddr(word))
    }

    /// A test that the upper half of each word in it passes, and that vectorises.
    #[inline(always)]
    pub fn upper_half_test(self) -> impl Fn(u32) -> bool {
        let halves = |span: Span| ((span.start.0 >> 32) as u32, ((span.len() >> 32) + 1) as u32);
        // No address has this half, and unlike -1 it is rare as data.
        let nowhere = (0x9e37_79b9, 0);
        let ranges =
            [self.0, self.1].map(|span| if span.is_empty() { nowhere } else { halves(span) });
        move |half| {
            (half.wrapping_sub(ranges[0].0) <= ranges[0].1)
                | (half.wrapping_sub(ranges[1].0) <= ranges[1].1)
        }
    }

    /// The words that it contains, with their indices.
    pub fn matches(self, words: &[u64]) -> impl Iterator<Item = (usize, u64)> {
        const GROUP: usize = 64;
        // Whole groups are ruled out by their upper halves.
        let is_near = self.upper_half_test();
        let near = move |word: &u64| is_near((word >> 32) as u32);
        (words.chunks(GROUP).enumerate())
            .filter(move |(_, group)| group.iter().fold(false, |any, word| any | near(word)))
            .flat_map(|(index, group)| (index * GROUP..).zip(group.iter().copied()))
            .filter(move |(_, word)| self.contains(*word))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_words_in_either_range_match() {
        let across = Span::at(HostAddr(0x7000_ffff_fff0), 0x20);
        let mut words = vec![0; 200];
        words[3] = across.start.0 - 1;
        words[70] = across.end.0 - 1;
        words[130] = across.end.0;
        words[199] = 500;
        let found = |filter: AddressFilter| filter.matches(&words).collect::<Vec<_>>();
        assert_eq!(found(AddressFilter(across, Span::EMPTY)), [(70, words[70])]);
        assert_eq!(
            found(AddressFilter(across, Span::at(HostAddr(500), 1))),
            [(70, words[70]), (199, 500)]
        );
    }
}
