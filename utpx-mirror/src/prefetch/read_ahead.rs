//! Read-ahead for a sequential scan. A fault fetches only the start of a long window, and the rest
//! is fetched in pieces while the thread works through that.

use std::collections::VecDeque;

use crate::addr::{GRANULE, HostAddr, Span};
use crate::backend::Access;

/// A fault that comes meanwhile waits for one piece.
const PIECE: u64 = 2 * GRANULE;

/// The rest of each scan's window. The scans take turns.
#[derive(Default)]
pub struct ReadAhead(VecDeque<(Span, Access)>);

impl ReadAhead {
    /// The part of `window` that the thread at `addr` needs first.
    pub fn urgent_part(window: Span, addr: HostAddr) -> Span {
        Span { end: HostAddr((addr.0 + 1).next_multiple_of(GRANULE)).min(window.end), ..window }
    }

    /// Queues what is left of `window` after the part that has been `fetched`.
    pub fn schedule(&mut self, window: Span, fetched: Span, access: Access) {
        self.0.retain(|(scheduled, _)| !scheduled.overlaps(window));
        self.push(Span { start: fetched.end, ..window }, access);
    }

    pub fn next_piece(&self) -> Option<(Span, Access)> {
        self.0.front().map(|&(rest, access)| (Span::at(rest.start, PIECE).clip(rest), access))
    }

    /// `piece`, the next one, has been fetched.
    pub fn advance(&mut self, piece: Span) {
        if let Some((rest, access)) = self.0.pop_front() {
            self.push(Span { start: piece.end, ..rest }, access);
        }
    }

    /// Drops the window that the next piece belongs to.
    pub fn skip(&mut self) {
        self.0.pop_front();
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    fn push(&mut self, rest: Span, access: Access) {
        if !rest.is_empty() {
            self.0.push_back((rest, access));
        }
    }
}
