//! Growing the arena with use, where a limit on the address space would count all of it.
//!
//! Each extent is a reservation of its own on the device, so no segment may span two: an extent's
//! last granule is never handed out.

use super::state::State;
use super::{Device, EXTENT, Error, GRANULE, HostPages};
use crate::Event;
use crate::addr::{HostAddr, Span};

impl<D: Device, P: HostPages> State<D, P> {
    pub fn note_first_extent(&mut self) {
        let arena = self.pages.arena();
        match self.pages.address_budget() {
            Some(_) => self.note_extent(Span::at(arena.start, 1).grow_to(EXTENT)),
            None => self.extents.insert(arena),
        }
    }

    /// Returns whether `span`, which is about to be a segment, is mapped now.
    pub fn map_extent_for(&mut self, span: Span) -> bool {
        let Some(budget) = self.pages.address_budget().filter(|_| !self.extents.covers(span))
        else {
            return true;
        };
        let mapped: u64 = self.extents.runs().map(Span::len).sum();
        let missing = |len| {
            let wanted = Span::at(span.start, len).grow_to(EXTENT);
            self.extents.gaps(Span { end: wanted.end.min(self.pages.arena().end), ..wanted })
        };
        // Growing by half keeps an array that is reallocated ever larger from leaving a trail.
        let needed = span.len() + GRANULE;
        let fits =
            |gaps: &Vec<Span>| mapped + gaps.iter().map(|gap| gap.len()).sum::<u64>() <= budget;
        let Some(gaps) = [needed.max(mapped / 2), needed].map(missing).into_iter().find(fits)
        else {
            return false;
        };
        gaps.into_iter().all(|gap| {
            let reserved = self.device.reserve(gap).map_err(Error::from);
            let mapped = reserved.and_then(|()| Ok(self.pages.extend(gap)?));
            mapped
                .inspect(|()| self.note_extent(gap))
                .inspect_err(|error| self.environment.report(Event::ExtendFailed(gap, error)))
                .is_ok()
        })
    }

    fn note_extent(&mut self, extent: Span) {
        self.extents.insert(extent);
        self.vacancies.withdraw(Span { start: HostAddr(extent.end.0 - GRANULE), ..extent });
    }
}
