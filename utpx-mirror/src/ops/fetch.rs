//! Takes pages from the device for the host, once the program's work is over.

use crate::addr::Span;
use crate::backend::{Access, Backend};
use crate::error::{DeviceError, Error, Failure};
use crate::locks::{Drained, Transaction};
use crate::state::State;

/// Opens pages of one mirrored allocation, as faults would.
pub fn open_for(tx: &mut Transaction<'_>, span: Span, access: Access) -> Result<(), Error> {
    let backend = tx.backend();
    let access = backend.granted(access);
    if span.is_empty() || tx.coherence.allowing(access).covers(span) {
        return Ok(());
    }
    let drained = tx.drain()?;
    for closed in tx.coherence.allowing(Access::Read).gaps(span) {
        fetch(tx, backend, drained, closed, access)?;
    }
    let shared = tx.coherence.allowing(access).gaps(span);
    shared.into_iter().try_for_each(|shared| make_dirty(tx, backend, drained, shared))
}

/// Device to Shared or Host.
pub fn fetch(
    state: &mut State,
    backend: Backend<'_>,
    drained: Drained,
    span: Span,
    access: Access,
) -> Result<(), Error> {
    if let Err(error) = drained.check().and_then(|()| download_and_compare(state, backend, span)) {
        backend.tolerate_crash(error)?;
        backend.pages.populate(span)?;
    }
    backend.status.faults.add(1);
    open_downloaded(state, backend, span, access)
}

/// Shared to Host. It needs the wait because an enqueued copy may have yet to read the device's
/// pages, which the next upload replaces.
pub fn make_dirty(
    state: &mut State,
    backend: Backend<'_>,
    drained: Drained,
    span: Span,
) -> Result<(), Error> {
    match drained.check() {
        // With the device gone, the host's copy is the only one, and it is up to date.
        Err(error) if matches!(error.failure, Failure::Crashed | Failure::ShutDown) => {}
        other => other?,
    }
    backend.status.faults.add(1);
    Ok(state.coherence.make_dirty(backend.pages, span)?)
}

pub fn open_downloaded(
    state: &mut State,
    backend: Backend<'_>,
    span: Span,
    access: Access,
) -> Result<(), Error> {
    if let Some(segment) = state.heap.segment_at(span.start) {
        state.placement.note_fetched(segment, span.len());
    }
    Ok(state.coherence.open_downloaded(backend.pages, span, access)?)
}

/// Downloads `span`, and tells the policy whether kernels have changed the block that it samples.
fn download_and_compare(
    state: &mut State,
    backend: Backend<'_>,
    span: Span,
) -> Result<(), DeviceError> {
    let State { heap, coherence, placement, .. } = state;
    let sample = heap.segment_at(span.start).and_then(|segment| {
        let block = placement.take_sample(segment).filter(|block| span.covers(*block))?;
        Some((segment, block, backend.read_words(block)))
    });
    coherence.dma_mut().download(backend, heap, &[span])?;
    if let Some((segment, block, before)) = sample
        && before != backend.read_words(block)
    {
        placement.note_changed(segment, block);
    }
    Ok(())
}
