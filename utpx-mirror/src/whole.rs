//! Granules that are open in one piece, which lets the host map each as a huge page.
//!
//! Only Host pages are opened so. Closing or protecting any part of such a granule may unmap all of
//! it, so it is split first; and since a held page must never be unmapped, no held granule is whole.

use super::state::State;
use super::{Access, Device, Error, GRANULE, HostPages};
use crate::addr::Span;

impl<D: Device, P: HostPages> State<D, P> {
    /// Opens closed pages that the host has the newest copy of.
    pub fn open_fetched(&mut self, span: Span, access: Access) -> Result<(), Error> {
        self.note_fetch(span);
        self.open.insert(span);
        if access == Access::Write {
            self.dirty.insert(span);
        }
        let whole = span.shrink_to(GRANULE);
        if access == Access::Read || whole.is_empty() {
            return Ok(self.pages.open(span, access)?);
        }
        self.whole.insert(whole);
        self.pages.open_huge(whole)?;
        let edges = [Span { end: whole.start, ..span }, Span { start: whole.end, ..span }];
        let mut edges = edges.into_iter().filter(|edge| !edge.is_empty());
        Ok(edges.try_for_each(|edge| self.pages.open(edge, access))?)
    }

    /// Maps every whole granule that `span` touches page by page.
    pub fn split(&mut self, span: Span) -> Result<(), Error> {
        for run in self.whole.within(span.grow_to(GRANULE)).collect::<Vec<_>>() {
            self.whole.remove(run);
            self.pages.close(run)?;
            self.pages.open(run, Access::Write)?;
        }
        Ok(())
    }

    /// The same for those that it covers only in part.
    pub fn split_edges(&mut self, span: Span) -> Result<(), Error> {
        [span.start, span.end].into_iter().try_for_each(|edge| self.split(Span::at(edge, 0)))
    }
}
