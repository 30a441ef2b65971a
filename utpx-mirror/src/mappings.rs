//! What the program does to the mappings of its managed memory, which it takes for private and
//! anonymous ones: `mprotect`, `MADV_DONTNEED` and `MAP_FIXED`. Spans are whole pages, and what lies
//! between allocations is left alone.

use super::demote::Reason;
use super::spans::SpanSet;
use super::state::{Allocation, Backing, Place, State};
use super::{Access, Device, Error, GRANULE, HostPages, Mirror};
use crate::addr::{AliasAddr, Span};

impl<D: Device, P: HostPages> Mirror<D, P> {
    /// Limits what the host may do in `span`. It moves no data and waits for no work.
    pub fn permit(&self, span: Span, allowed: Option<Access>) -> Result<(), Error> {
        self.gate.write(|state| {
            let mut parts = state.allocations_in(span).into_iter();
            parts.try_for_each(|(_, part)| state.permit_pages(part, allowed))
        })
    }

    /// Makes `span` read as zeros on both sides, and frees what host memory it can.
    pub fn clear(&self, span: Span) -> Result<(), Error> {
        self.change(|state| {
            state.limit_runs()?;
            let mut parts = state.allocations_in(span).into_iter();
            parts.try_for_each(|(allocation, part)| state.clear(allocation, part))
        })
    }

    /// Lets `change` put other pages in the program's view of `span`, and demotes what it touches
    /// to those. It returns whether it did, and leaves them writable.
    pub fn remap(&self, span: Span, mut change: impl FnMut() -> bool) -> Result<(), Error> {
        self.change(|state| state.remap(span, &mut change))
    }

    /// How far from the start of `span`, which may be any bytes, the program allows itself `access`.
    pub fn permitted_len(&self, span: Span, access: Access) -> u64 {
        self.gate.read().pages.permitted_len(span, access)
    }

    /// The parts of `span` that `remap` has changed.
    pub fn remapped(&self, span: Span) -> Vec<Span> {
        self.gate.read().remapped.within(span).collect()
    }

    /// The same pages in a mapping that never closes.
    pub fn alias(&self, span: Span) -> AliasAddr {
        self.gate.read().pages.alias(span.start)
    }
}

impl<D: Device, P: HostPages> State<D, P> {
    /// `span` lies in one segment.
    pub fn permit_pages(&mut self, span: Span, allowed: Option<Access>) -> Result<(), Error> {
        if allowed == Some(Access::Write)
            && self.pages.permitted_len(span, Access::Write) == span.len()
        {
            return Ok(());
        }
        let permit = |piece, open| self.pages.permit(piece, allowed, open);
        if !self.segment_at(span.start).is_some_and(|segment| segment.is_watched()) {
            return Ok(permit(span, Some(Access::Write))?);
        }
        let mut writable = SpanSet::default();
        for set in [&self.dirty, &self.kept_open, &self.lent] {
            set.within(span).for_each(|run| writable.insert(run));
        }
        writable.runs().try_for_each(|run| permit(run, Some(Access::Write)))?;
        for rest in writable.gaps(span) {
            self.open.within(rest).try_for_each(|run| permit(run, Some(Access::Read)))?;
            self.open.gaps(rest).into_iter().try_for_each(|closed| permit(closed, None))?;
        }
        Ok(())
    }

    fn clear(&mut self, allocation: Allocation, span: Span) -> Result<(), Error> {
        let is_held = self.is_held(span.grow_to(GRANULE));
        // What the host has written, and would not give back, needs nothing of the device.
        let stays_open = span.shrink_to(GRANULE).is_empty() && self.dirty.covers(span);
        if let Place::Mirrored(device) = allocation.place
            && !stays_open
        {
            self.wait_for_program()?;
            if is_held {
                self.open_for(span, Access::Write)?;
            } else {
                self.split_edges(span)?;
                self.pages.close(span)?;
                self.device.zero(device + (span.start - allocation.span.start), span.len())?;
                self.device.finish()?;
                self.forget(span);
                return self.discard_granules(span).map(drop);
            }
        }
        let can_discard = allocation.place == Place::Unexposed && !is_held;
        let kept = if can_discard { self.discard_granules(span)? } else { vec![span] };
        for piece in kept {
            self.pages.present(piece)?.into_iter().for_each(|run| self.pages.zero(run));
        }
        Ok(())
    }

    /// Discards the whole granules that are not pinned, and returns the rest. A hole in a part of a
    /// huge page would unmap all of it.
    fn discard_granules(&mut self, span: Span) -> Result<Vec<Span>, Error> {
        self.pages
            .stop_prefault(self.segment_at(span.start).map_or(span, |segment| segment.span))?;
        let mut kept = SpanSet::default();
        kept.insert(span);
        for (piece, _) in self.split_at_pins(span).into_iter().filter(|(_, pinned)| !pinned) {
            let whole = piece.shrink_to(GRANULE);
            if !whole.is_empty() {
                self.pages.discard(whole)?;
                kept.remove(whole);
            }
        }
        Ok(kept.runs().collect())
    }

    fn remap(&mut self, span: Span, change: &mut impl FnMut() -> bool) -> Result<(), Error> {
        self.wait_for_program()?;
        let segments = self.segments_in(span);
        // A driver that cannot unregister memory follows the mappings by itself.
        let mut unregistered = Vec::new();
        for segment in &segments {
            if segment.backing != Backing::Host {
                self.unmirror(*segment)?;
            } else if self.device.unmap_host(segment.span.start).is_ok() {
                unregistered.push(*segment);
            }
        }
        if change() {
            self.remapped.insert(span);
            self.permit_pages(span, Some(Access::Write))?;
        }
        unregistered.into_iter().try_for_each(|segment| self.register(segment))?;
        let mut others = segments.into_iter().filter(|segment| segment.backing != Backing::Host);
        others.try_for_each(|segment| self.map_host(segment, Reason::Remapped))
    }
}
