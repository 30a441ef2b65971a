//! The unused addresses between segments, and the mappings (VMAs) that they cost.
//!
//! `vm.max_map_count` limits a process's mappings, and each change of protection along the arena
//! starts another. A hole is inaccessible, so that a use after free crashes, only while there are
//! few. Further ones are mapped and watched like their neighbours, and so merge with them.

use crate::addr::{HostAddr, Span};
use crate::backend::HostPages;
use crate::error::PagesError;
use crate::spans::SpanSet;

#[derive(Default)]
pub struct Holes {
    /// The segments and the merged holes.
    accessible: SpanSet,
    merged: SpanSet,
    /// The segments and the merged holes that are watched.
    watched: SpanSet,
}

impl Holes {
    /// Commits vacant addresses for a segment.
    pub fn fill(&mut self, pages: &dyn HostPages, span: Span) -> Result<(), PagesError> {
        if self.merged.overlaps(span) {
            self.decommit(pages, span)?;
        }
        self.accessible.insert(span);
        pages.commit(span)
    }

    /// Makes a hole where a segment was.
    pub fn punch(&mut self, pages: &dyn HostPages, span: Span) -> Result<(), PagesError> {
        let hole = self.merged.joined_with(span);
        self.decommit(pages, hole)?;
        let neighbours = [HostAddr(hole.start.0 - 1), hole.end];
        if self.accessible.run_count() <= pages.max_holes()
            || neighbours.iter().any(|it| self.accessible.run_at(*it).is_none())
        {
            return Ok(());
        }
        let is_watched = neighbours.iter().any(|it| self.watched.run_at(*it).is_some());
        self.accessible.insert(hole);
        self.merged.insert(hole);
        pages.commit(hole)?;
        if is_watched { self.watch(pages, hole) } else { Ok(()) }
    }

    /// Makes a merged hole at `addr` inaccessible, so that the use after free there crashes.
    pub fn unmerge_at(&mut self, pages: &dyn HostPages, addr: HostAddr) -> Result<(), PagesError> {
        self.merged.run_at(addr).map_or(Ok(()), |hole| self.decommit(pages, hole))
    }

    /// Whether the process can spare the mappings that watching a segment takes.
    pub fn can_watch(&self, pages: &dyn HostPages, span: Span) -> bool {
        let around = self.merged.joined_with(span);
        self.watched.run_count() < 4 * pages.max_holes()
            || self.watched.joined_with(around) != around
    }

    /// The segment at `span` has just been watched; the merged holes beside it follow.
    pub fn watch_beside(&mut self, pages: &dyn HostPages, span: Span) -> Result<(), PagesError> {
        self.watched.insert(span);
        let unwatched = self.watched.gaps(self.merged.joined_with(span));
        unwatched.into_iter().try_for_each(|hole| self.watch(pages, hole))
    }

    pub fn note_unwatched(&mut self, span: Span) {
        self.watched.remove(span);
    }

    fn watch(&mut self, pages: &dyn HostPages, hole: Span) -> Result<(), PagesError> {
        self.watched.insert(hole);
        pages.watch(hole, 0)
    }

    fn decommit(&mut self, pages: &dyn HostPages, span: Span) -> Result<(), PagesError> {
        let Holes { accessible, merged, watched } = self;
        [accessible, merged, watched].into_iter().for_each(|set| set.remove(span));
        pages.decommit(span)
    }
}
