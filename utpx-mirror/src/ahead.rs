//! Reading ahead of a scan. A fault opens only the start of a long window, and the rest is fetched
//! in pieces while the thread works through that.
//!
//! What is planned is only a wish: each piece is checked against the records when its turn comes.

use super::state::State;
use super::{Access, Device, Error, GRANULE, HostPages};
use crate::addr::{HostAddr, Span};

/// A fault that comes meanwhile waits for one piece.
const PIECE: u64 = 2 * GRANULE;

impl<D: Device, P: HostPages> State<D, P> {
    /// Fetches the part of `window` that the thread at `addr` needs first, and plans the rest.
    pub fn fetch_and_plan(
        &mut self,
        window: Span,
        addr: HostAddr,
        access: Access,
    ) -> Result<(), Error> {
        let edge = HostAddr((addr.0 + 1).next_multiple_of(GRANULE)).min(window.end);
        self.fetch(Span { start: window.start, end: edge }, access)?;
        self.ahead.retain(|(planned, _)| planned.clip(window).is_empty());
        if edge < window.end {
            self.ahead.push_back((Span { start: edge, end: window.end }, access));
        }
        Ok(())
    }

    /// Fetches one piece. No admitted work is running.
    pub fn read_ahead(&mut self) -> Result<(), Error> {
        let Some(&(planned, access)) = self.ahead.front() else { return Ok(()) };
        let piece = Span::at(planned.start, PIECE).clip(planned);
        if self.mirror_around(piece).is_none() || self.open.overlaps(piece) {
            self.ahead.pop_front();
            return Ok(());
        }
        self.wait_for_program()?;
        self.download(&[piece])?;
        self.ahead.pop_front();
        if piece.end < planned.end {
            self.ahead.push_back((Span { start: piece.end, end: planned.end }, access));
        }
        self.open_fetched(piece, access)
    }
}
