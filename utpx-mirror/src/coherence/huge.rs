//! The granules that are open in one piece, and so may be mapped as huge pages.
//!
//! Only Host pages are opened so. Closing or protecting any part of such a granule may unmap all of
//! it, so it is split first; and since a held page must never be unmapped, no held granule is huge.

use crate::addr::{GRANULE, Span};
use crate::backend::{Access, HostPages};
use crate::error::PagesError;
use crate::spans::SpanSet;

#[derive(Default)]
pub struct HugePages(SpanSet);

impl HugePages {
    /// The huge granule that `page` lies in.
    pub fn around(&self, page: Span) -> Option<Span> {
        self.0.overlaps(page).then(|| page.grow_to(GRANULE))
    }

    /// Opens `span` for writing, in huge pages where it has whole granules.
    pub fn open(&mut self, pages: &dyn HostPages, span: Span) -> Result<(), PagesError> {
        let whole = span.shrink_to(GRANULE);
        if whole.is_empty() {
            return pages.open(span, Access::Write);
        }
        self.0.insert(whole);
        pages.open_huge(whole)?;
        let edges = [Span { end: whole.start, ..span }, Span { start: whole.end, ..span }];
        let mut edges = edges.into_iter().filter(|edge| !edge.is_empty());
        edges.try_for_each(|edge| pages.open(edge, Access::Write))
    }

    /// `span` was open before it was watched, so its whole granules may be huge.
    pub fn note_open(&mut self, span: Span) {
        self.0.insert(span.shrink_to(GRANULE));
    }

    pub fn forget(&mut self, span: Span) {
        self.0.remove(span);
    }

    /// Maps every huge granule that `span` touches page by page.
    pub fn split(&mut self, pages: &dyn HostPages, span: Span) -> Result<(), PagesError> {
        for run in self.0.within(span.grow_to(GRANULE)).collect::<Vec<_>>() {
            self.0.remove(run);
            pages.close(run)?;
            pages.open(run, Access::Write)?;
        }
        Ok(())
    }

    /// The same for those that it covers only in part.
    pub fn split_edges(&mut self, pages: &dyn HostPages, span: Span) -> Result<(), PagesError> {
        [span.start, span.end].into_iter().try_for_each(|edge| self.split(pages, Span::at(edge, 0)))
    }
}
