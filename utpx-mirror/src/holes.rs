//! The unused addresses between segments, and the mappings that they cost.
//!
//! A process has a limited number of mappings, and each change of protection along the arena starts
//! another. A hole is inaccessible, so that a use after free crashes, only while there are few.
//! Further ones are blended: mapped and watched like their neighbours, with which they then merge.

use super::spans::SpanSet;
use super::state::State;
use super::{Device, Error, HostPages};
use crate::addr::{HostAddr, Span};

#[derive(Default)]
pub struct Holes {
    /// The segments and the blended holes.
    accessible: SpanSet,
    blended: SpanSet,
    /// The segments and the blended holes that are watched.
    watched: SpanSet,
}

impl Holes {
    pub fn note_unwatched(&mut self, span: Span) {
        self.watched.remove(span);
    }
}

impl<D: Device, P: HostPages> State<D, P> {
    /// Makes vacant addresses usable for a segment.
    pub fn fill_hole(&mut self, span: Span) -> Result<(), Error> {
        if self.holes.blended.overlaps(span) {
            self.decommit(span)?;
        }
        self.holes.accessible.insert(span);
        Ok(self.pages.commit(span)?)
    }

    /// Frees the pages of a segment that has gone.
    pub fn make_hole(&mut self, span: Span) -> Result<(), Error> {
        let hole = self.holes.blended.joined_with(span);
        self.decommit(hole)?;
        let Holes { accessible, watched, .. } = &self.holes;
        let neighbours = [HostAddr(hole.start.0 - 1), hole.end];
        if accessible.run_count() <= self.pages.max_holes()
            || neighbours.iter().any(|it| accessible.run_at(*it).is_none())
        {
            return Ok(());
        }
        let is_watched = neighbours.iter().any(|it| watched.run_at(*it).is_some());
        self.holes.accessible.insert(hole);
        self.holes.blended.insert(hole);
        self.pages.commit(hole)?;
        if is_watched { self.watch_hole(hole) } else { Ok(()) }
    }

    /// The program has used freed memory. If that has not crashed it yet, it will now.
    pub fn retract_hole_at(&mut self, page: Span) -> Result<(), Error> {
        self.holes.blended.run_at(page.start).map_or(Ok(()), |hole| self.decommit(hole))
    }

    /// Whether the mappings can be spared that watching a segment takes.
    pub fn can_watch(&self, span: Span) -> bool {
        let (watched, around) = (&self.holes.watched, self.holes.blended.joined_with(span));
        watched.run_count() < 4 * self.pages.max_holes() || watched.joined_with(around) != around
    }

    /// The segment at `span` has just been watched.
    pub fn watch_holes_beside(&mut self, span: Span) -> Result<(), Error> {
        self.holes.watched.insert(span);
        let unwatched = self.holes.watched.gaps(self.holes.blended.joined_with(span));
        unwatched.into_iter().try_for_each(|hole| self.watch_hole(hole))
    }

    fn watch_hole(&mut self, hole: Span) -> Result<(), Error> {
        self.holes.watched.insert(hole);
        Ok(self.pages.watch(hole, 0)?)
    }

    fn decommit(&mut self, span: Span) -> Result<(), Error> {
        let Holes { accessible, blended, watched } = &mut self.holes;
        [accessible, blended, watched].into_iter().for_each(|set| set.remove(span));
        Ok(self.pages.decommit(span)?)
    }
}
