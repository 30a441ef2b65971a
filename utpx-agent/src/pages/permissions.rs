//! The protections that the program has set with `mprotect`. The view never allows more.

use utpx_mirror::addr::Span;
use utpx_mirror::{Access, Fault, SpanSet};

#[derive(Default)]
pub struct Permissions {
    unwritable: SpanSet,
    /// A subset of `unwritable`.
    unreadable: SpanSet,
}

impl Permissions {
    pub fn set(&mut self, span: Span, allowed: Option<Access>) {
        let put =
            |set: &mut SpanSet, is_in| if is_in { set.insert(span) } else { set.remove(span) };
        put(&mut self.unwritable, allowed != Some(Access::Write));
        put(&mut self.unreadable, allowed.is_none());
    }

    /// How far from its start `span` allows `access`.
    pub fn permitted_len(&self, span: Span, access: Access) -> u64 {
        let set = if access == Access::Write { &self.unwritable } else { &self.unreadable };
        set.within(span).next().map_or(span.end, |denied| denied.start) - span.start
    }

    pub fn forbid(&self, fault: Fault) -> bool {
        self.permitted_len(Span::at(fault.addr, 1), fault.access) == 0
    }

    /// `span` in pieces, each with as much of `wanted` as the program allows there.
    pub fn limit(&self, span: Span, wanted: Option<Access>) -> Vec<(Span, Option<Access>)> {
        if wanted.is_none() || !self.unwritable.overlaps(span) {
            return vec![(span, wanted)];
        }
        let free = self.unwritable.gaps(span).into_iter().map(|piece| (piece, wanted));
        let readable = self.unwritable.within(span).flat_map(|run| self.unreadable.gaps(run));
        let denied = self.unreadable.within(span).map(|piece| (piece, None));
        free.chain(readable.map(|piece| (piece, Some(Access::Read)))).chain(denied).collect()
    }
}
