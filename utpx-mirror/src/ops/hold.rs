//! Gives code that takes no page faults access to the host's pages.

use super::{admit, fetch};
use crate::addr::{HostAddr, Span};
use crate::backend::Access;
use crate::error::Error;
use crate::heap::Place;
use crate::holds::HoldId;
use crate::locks::Transaction;
use crate::state::State;

/// Holds `len` bytes, or as many as the allocation has, or with `None` all of it.
pub fn hold(
    tx: &mut Transaction<'_>,
    start: HostAddr,
    len: Option<u64>,
    access: Access,
) -> Result<Option<HoldId>, Error> {
    let backend = tx.backend();
    admit::limit_runs(tx, backend)?;
    tx.holds.release_finished();
    let Some(allocation) = tx.heap.allocation_at(start).filter(|it| it.place != Place::Demoted)
    else {
        return Ok(None);
    };
    let blocks = |len| allocation.blocks(Span::at(start, len).clip(allocation.span));
    let span = len.map_or(allocation.pages(), blocks);
    if allocation.place == Place::Unexposed {
        // So that none is missing should the segment be watched.
        backend.pages.populate(span)?;
    } else {
        fetch::open_for(tx, span, access)?;
    }
    tx.coherence.isolate(backend.pages, span)?;
    Ok(Some(tx.holds.insert(span)))
}

/// The pieces in which to copy `span` out of the alias, if the host has the newest copy of all of it.
pub fn host_pieces(state: &State, span: Span) -> Option<Vec<Span>> {
    let on_host = match state.heap.allocation_around(span)?.place {
        Place::Unexposed => true,
        Place::Mirrored(_) => state.coherence.allowing(Access::Read).covers(span),
        // The GPU knows those pages by their own address already.
        Place::Demoted => false,
    };
    let pieces = || state.coherence.dma().split_at_pins(span).into_iter();
    on_host.then(|| pieces().map(|(piece, _)| piece).collect())
}
