//! Grows the arena with use, where a limit on the address space (`ulimit -v`) would count all of it.
//!
//! Each extent is a reservation of its own on the device, so no segment may span two: an extent's
//! last granule is never allocated.

use super::vacancies::Vacancies;
use crate::addr::{EXTENT, GRANULE, HostAddr, Span};
use crate::backend::{Backend, Event, HostPages};
use crate::error::Error;
use crate::spans::SpanSet;

/// The parts of the arena that are mapped.
#[derive(Default)]
pub struct Extents(SpanSet);

impl Extents {
    pub fn new(pages: &dyn HostPages, vacancies: &mut Vacancies) -> Extents {
        let mut extents = Extents::default();
        match pages.address_budget() {
            Some(_) => extents.add(vacancies, Span::at(pages.arena().start, 1).grow_to(EXTENT)),
            None => extents.0.insert(pages.arena()),
        }
        extents
    }

    /// Maps what is missing of `span`, which is about to be a segment. Returns whether it could.
    pub fn map(&mut self, backend: Backend<'_>, vacancies: &mut Vacancies, span: Span) -> bool {
        let Backend { device, pages, .. } = backend;
        let Some(budget) = pages.address_budget().filter(|_| !self.0.covers(span)) else {
            return true;
        };
        let mapped: u64 = self.0.runs().map(Span::len).sum();
        let missing = |len| {
            let wanted = Span::at(span.start, len).grow_to(EXTENT);
            self.0.gaps(Span { end: wanted.end.min(pages.arena().end), ..wanted })
        };
        // Growing by half keeps an array that is reallocated ever larger from fragmenting the arena.
        let needed = span.len() + GRANULE;
        let fits =
            |gaps: &Vec<Span>| mapped + gaps.iter().map(|gap| gap.len()).sum::<u64>() <= budget;
        let Some(gaps) = [needed.max(mapped / 2), needed].map(missing).into_iter().find(fits)
        else {
            return false;
        };
        gaps.into_iter().all(|gap| {
            let reserved = device.reserve(gap).map_err(Error::from);
            let mapped = reserved.and_then(|()| Ok(pages.extend(gap)?));
            mapped
                .inspect(|()| self.add(vacancies, gap))
                .inspect_err(|error| backend.report(Event::ExtendFailed(gap, error)))
                .is_ok()
        })
    }

    fn add(&mut self, vacancies: &mut Vacancies, extent: Span) {
        self.0.insert(extent);
        vacancies.withdraw(Span { start: HostAddr(extent.end.0 - GRANULE), ..extent });
    }
}
