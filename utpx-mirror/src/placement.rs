//! Where in the arena a segment goes, and when it gets device pages.
//!
//! In a structure passed by value, a 32-bit member followed by padding that holds the top half of a
//! stale pointer looks like a pointer, and is translated. That is harmless if translation keeps the
//! low 32 bits. Where the device picks its own addresses, there are two ways to stay safe:
//!
//! - A small segment gets addresses whose low 32 bits no ordinary integer or float has.
//! - A large one does not fit there. It gets its device pages at once, and host addresses to match.

use super::free_list::FreeList;
use super::state::{Backing, DevicePages, Segment, State};
use super::{Device, DeviceError, Error, Failure, GRANULE, HostPages};
use crate::addr::{DeviceAddr, HostAddr, PAGE, Span};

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

    fn must_match(&self, span: Span) -> bool {
        self.matched_region.is_some_and(|region| region.covers(span))
    }

    fn take_matching(&mut self, len: u64, device: DeviceAddr) -> Option<Span> {
        let room = self.matched.take(len + KEPT_BITS)?;
        let span = Span::at(room.start + device.0.wrapping_sub(room.start.0) % KEPT_BITS, len);
        self.matched.give(room);
        self.matched.withdraw(span);
        Some(span)
    }
}

impl<D: Device, P: HostPages> State<D, P> {
    /// Adds a segment of at least `room` bytes, of which allocations can occupy `body`.
    pub fn add_segment(&mut self, room: u64, body: u64) -> Result<Option<Segment>, Error> {
        let (len, body) = (room.next_multiple_of(GRANULE), body.next_multiple_of(GRANULE));
        let small = self.vacancies.matched_region.is_none() || len <= MAX_SMALL;
        let placed = match small.then(|| self.vacancies.anywhere.take(len)).flatten() {
            Some(span) => Some((span, Backing::None)),
            None if self.vacancies.matched_region.is_some() => self.place_matched(len, body)?,
            None => None,
        };
        let Some((span, backing)) = placed else { return Ok(None) };
        if !self.map_extent_for(span) {
            self.vacancies.give(span);
            if let Backing::Reserved(pages) = backing {
                self.device.release(pages.base, pages.len)?;
            }
            return Ok(None);
        }
        self.fill_hole(span)?;
        let segment = Segment { span, body: Span::at(span.start, body), backing };
        self.segments.insert(span.start, segment);
        Ok(Some(segment))
    }

    fn place_matched(&mut self, len: u64, body: u64) -> Result<Option<(Span, Backing)>, Error> {
        let anywhere = Span::at(self.pages.arena().start, body);
        let Some(base) = unless_full(self.device.allocate(anywhere))? else {
            return Ok(self.vacancies.matched.take(len).map(|span| (span, Backing::None)));
        };
        let span =
            base.0.is_multiple_of(PAGE).then(|| self.vacancies.take_matching(len, base)).flatten();
        if span.is_none() {
            self.device.release(base, body)?;
        }
        Ok(span.map(|span| (span, Backing::Reserved(DevicePages { base, len: body, at: base }))))
    }

    /// Device pages for a segment that is being exposed, or `None` if the device is full.
    pub fn device_pages(&mut self, segment: Segment) -> Result<Option<DevicePages>, Error> {
        if let Backing::Reserved(pages) = segment.backing {
            return Ok(Some(pages));
        }
        // With 4 GiB to spare, any allocation holds an address with the right low bits.
        let spare = if self.vacancies.must_match(segment.span) { KEPT_BITS } else { 0 };
        let len = segment.body.len() + spare;
        loop {
            if let Some(base) =
                unless_full(self.device.allocate(Span::at(segment.span.start, len)))?
            {
                let skip = segment.span.start.0.wrapping_sub(base.0) % spare.max(1);
                return Ok(Some(DevicePages { base, len, at: base + skip }));
            }
            if !self.drop_a_reservation()? {
                return Ok(None);
            }
        }
    }

    /// Frees the largest set of device pages that is not in use yet. Returns whether there was one.
    pub fn drop_a_reservation(&mut self) -> Result<bool, Error> {
        let reserved = self.segments.values().filter_map(|segment| match segment.backing {
            Backing::Reserved(pages) => Some((*segment, pages)),
            _ => None,
        });
        let Some((segment, pages)) = reserved.max_by_key(|(_, pages)| pages.len) else {
            return Ok(false);
        };
        // Releasing may wait for the device.
        self.wait_for_program()?;
        self.device.release(pages.base, pages.len)?;
        self.set_backing(segment, Backing::None);
        Ok(true)
    }
}

fn unless_full(result: Result<DeviceAddr, DeviceError>) -> Result<Option<DeviceAddr>, DeviceError> {
    match result {
        Err(error) if error.failure == Failure::OutOfMemory => Ok(None),
        other => other.map(Some),
    }
}
