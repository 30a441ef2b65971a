//! Chooses host addresses for a segment, such that translating a false pointer does no harm.
//!
//! In a structure passed by value, a 32-bit member followed by padding that holds the top half of a
//! stale pointer looks like a pointer, and is translated. That is harmless if translation keeps the
//! low 32 bits. Where the device picks its own addresses, there are two ways to stay safe:
//!
//! - A small segment gets addresses whose low 32 bits no ordinary integer or float has.
//! - A large one does not fit there. It gets its device pages at once, and host addresses to match.

use super::free_list::FreeList;
use crate::addr::{DeviceAddr, GRANULE, HostAddr, Span};

/// Under `rewrite`, a translation must keep an address modulo this.
pub const KEPT_BITS: u64 = 1 << 32;

/// As integers these are below -1.6e9, and as floats, negative and smaller than 1e-20.
const UNLIKELY: (u64, u64) = (0x8100_0000, 0x9e00_0000);
const MAX_SMALL: u64 = 256 << 20;

/// The arena's unused addresses.
#[derive(Default)]
pub struct Vacancies {
    /// For segments that may get any device address.
    anywhere: FreeList,
    /// For those that need one with the same low bits, all within `matched_region`.
    matched: FreeList,
    matched_region: Option<Span>,
}

impl Vacancies {
    pub fn new(arena: Span, keeps_low_bits: bool) -> Vacancies {
        let mut vacancies = Vacancies::default();
        if keeps_low_bits {
            vacancies.anywhere.give(arena);
            return vacancies;
        }
        let middle = arena.start + (arena.len() / 2).next_multiple_of(GRANULE);
        for base in (arena.start.0 / KEPT_BITS..=middle.0 / KEPT_BITS).map(|high| high * KEPT_BITS)
        {
            let window =
                Span { start: HostAddr(base + UNLIKELY.0), end: HostAddr(base + UNLIKELY.1) };
            vacancies.anywhere.give(window.clip(Span { start: arena.start, end: middle }));
        }
        let region = Span { start: middle, end: arena.end };
        vacancies.matched.give(region);
        Vacancies { matched_region: Some(region), ..vacancies }
    }

    pub fn give(&mut self, span: Span) {
        if self.must_match(span) { self.matched.give(span) } else { self.anywhere.give(span) }
    }

    pub fn withdraw(&mut self, span: Span) {
        self.matched.withdraw(span);
        self.anywhere.withdraw(span);
    }

    pub fn has_matched_region(&self) -> bool {
        self.matched_region.is_some()
    }

    /// Addresses for a segment that may get any device address, if it is small enough for that.
    pub fn take_unconstrained(&mut self, len: u64, alignment: u64) -> Option<Span> {
        (!self.has_matched_region() || len <= MAX_SMALL)
            .then(|| self.anywhere.take_aligned(len, alignment))?
    }

    /// Addresses that later device pages will have to match.
    pub fn take_matched(&mut self, len: u64) -> Option<Span> {
        self.matched.take(len)
    }

    pub fn must_match(&self, span: Span) -> bool {
        self.matched_region.is_some_and(|region| region.covers(span))
    }

    /// Addresses with the same low bits as `device`.
    pub fn take_matching(&mut self, len: u64, device: DeviceAddr) -> Option<Span> {
        let room = self.matched.take(len + KEPT_BITS)?;
        let span = Span::at(room.start + device.0.wrapping_sub(room.start.0) % KEPT_BITS, len);
        self.matched.give(room);
        self.matched.withdraw(span);
        Some(span)
    }
}
