//! Finds and translates mirrored addresses in a copy of a kernel's arguments.
//!
//! A structure passed by value is opaque, and may be packed, so any eight bytes of an argument can
//! be a pointer. Eight bytes that span two arguments cannot.

use std::ops::Range;

use crate::addr::HostAddr;
use crate::filter::AddressFilter;

const WORD: usize = size_of::<u64>();

/// The 8-byte values in a buffer that may point to managed memory.
#[derive(Debug, Default)]
pub struct Pointers {
    offsets: Vec<usize>,
    addresses: Vec<HostAddr>,
}

impl Pointers {
    pub fn find(
        bytes: &[u8],
        arguments: impl Iterator<Item = Range<usize>>,
        filter: AddressFilter,
    ) -> Self {
        let mut found = Pointers::default();
        for argument in arguments {
            let windows = bytes[argument.clone()].array_windows::<WORD>();
            for (offset, window) in (argument.start..).zip(windows) {
                let address = HostAddr(u64::from_ne_bytes(*window));
                if filter.contains(address.0) {
                    found.offsets.push(offset);
                    found.addresses.push(address);
                }
            }
        }
        found
    }

    pub fn addresses(&self) -> &[HostAddr] {
        &self.addresses
    }

    /// Returns how many words changed. Of two candidates that overlap, only one is a pointer: an
    /// aligned one is preferred.
    pub fn rewrite(&self, bytes: &mut [u8], translate: impl Fn(u64) -> u64) -> u64 {
        let candidates = || self.offsets.iter().copied().zip(&self.addresses);
        let aligned = candidates().filter(|(offset, _)| offset % WORD == 0);
        let packed = candidates().filter(|(offset, _)| offset % WORD != 0);
        let mut changed = 0;
        for (offset, address) in aligned.chain(packed) {
            let word = &mut bytes[offset..offset + WORD];
            let translated = translate(address.0);
            if translated != address.0 && *word == address.0.to_ne_bytes() {
                word.copy_from_slice(&translated.to_ne_bytes());
                changed += 1;
            }
        }
        changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::addr::Span;

    const BASE: u64 = 0x6b1d_9e00_0000;
    const DELTA: u64 = 0x0100_0000_0000;

    fn rewritten(mut bytes: Vec<u8>, sizes: &[usize]) -> Vec<u8> {
        let arguments = sizes.iter().scan(0, |end, size| {
            *end += size;
            Some(*end - size..*end)
        });
        let pointers = Pointers::find(
            &bytes,
            arguments,
            AddressFilter(Span::at(HostAddr(BASE), 1 << 40), Span::EMPTY),
        );
        pointers.rewrite(&mut bytes, |word| if word <= BASE + 4096 { word + DELTA } else { word });
        bytes
    }

    #[test]
    fn a_pointer_is_found_at_any_offset_of_a_structure() {
        for offset in 0..8 {
            let with = |word: u64| [&vec![7; offset][..], &word.to_ne_bytes(), &[9]].concat();
            assert_eq!(rewritten(with(BASE + 24), &[offset + 9]), with(BASE + 24 + DELTA));
        }
    }

    #[test]
    fn two_integers_that_spell_an_address_are_left_alone() {
        let bytes = BASE.to_ne_bytes().to_vec();
        assert_eq!(rewritten(bytes.clone(), &[4, 4]), bytes);
    }

    #[test]
    fn a_word_in_the_arena_but_in_no_allocation_is_left_alone() {
        let bytes = (BASE + 4097).to_ne_bytes().to_vec();
        assert_eq!(rewritten(bytes.clone(), &[8]), bytes);
    }
}
