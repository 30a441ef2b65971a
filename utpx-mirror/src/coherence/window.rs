//! How much one fault opens.

use crate::addr::{GRANULE, HostAddr, Span};
use crate::spans::SpanSet;

/// The most that one fault opens, or plans to read ahead.
const MAX_WINDOW: u64 = 32 << 20;

/// What to open for a fault in `block`, within `limit`. A run of `done` that leads up to the fault,
/// from either side, is taken for a sequential scan and is doubled. No state is kept, so any number
/// of threads can scan at once.
pub fn window(block: Span, limit: Span, done: &SpanSet) -> Span {
    let block = block.clip(limit);
    let reach = |addr| done.run_at(addr).map_or(0, |run| run.len().min(MAX_WINDOW));
    let (before, after) = (reach(HostAddr(block.start.0 - 1)), reach(block.end));
    let wanted = if before > 0 {
        let wanted = Span::at(block.start, before.max(block.len()));
        // Ending on a granule's edge lets the next window open huge pages.
        let whole = wanted.shrink_to(GRANULE);
        if whole.is_empty() { wanted } else { Span { end: whole.end, ..wanted } }
    } else {
        Span { start: HostAddr(block.end.0 - after.max(block.len())), end: block.end }
    };
    wanted.clip(limit)
}
