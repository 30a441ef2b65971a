//! Demotion: a segment permanently becomes pinned host memory at its own address, which kernels
//! reach over PCIe and which is never closed. That is correct for all but atomics from both sides at
//! once; see `placement`.

use crate::addr::Span;
use crate::backend::{Access, Backend, Event};
use crate::error::Error;
use crate::heap::{Backing, Place, Segment};
use crate::locks::Transaction;
use crate::placement::eviction_victim;
use crate::reason::Reason;
use crate::state::State;

pub fn within(tx: &mut Transaction<'_>, span: Span, reason: Reason) -> Result<(), Error> {
    tx.heap.segments_in(span).into_iter().try_for_each(|it| segment(tx, it, reason))
}

pub fn segment(tx: &mut Transaction<'_>, segment: Segment, reason: Reason) -> Result<(), Error> {
    if segment.backing == Backing::Host {
        return Ok(());
    }
    let backend = tx.backend();
    unmirror(tx, segment)?;
    backend.pages.stop_prefault(segment.span)?;
    map_host(tx, backend, segment, reason)
}

/// Frees the device pages of one segment, if freeing those of all would yield `needed` bytes.
/// Returns whether it did.
pub fn evict(tx: &mut Transaction<'_>, needed: u64) -> Result<bool, Error> {
    match eviction_victim(tx.heap.segments(), needed) {
        Some(victim) if victim.is_watched() => segment(tx, victim, Reason::DeviceFull)?,
        Some(victim) => unmirror(tx, victim)?,
        None => return Ok(false),
    }
    Ok(true)
}

/// Frees a segment's device pages, if it has any, and leaves it plain host memory. That is how it
/// stays if `map_host` fails.
pub fn unmirror(tx: &mut Transaction<'_>, segment: Segment) -> Result<(), Error> {
    let Some(pages) = segment.device_pages() else { return Ok(()) };
    let backend = tx.backend();
    // Even releasing unused pages may wait for the device.
    tx.drain()?.check()?;
    let State { heap, coherence, .. } = &mut **tx;
    if !segment.is_watched() {
        backend.device.release(pages.base, pages.len)?;
        heap.set_backing(segment, Backing::None);
        return Ok(());
    }
    let mirrors: Vec<_> = heap.members(segment.span).filter(|it| it.is_mirrored()).collect();
    let open = coherence.allowing(Access::Read);
    let closed: Vec<_> = mirrors.iter().flat_map(|mirror| open.gaps(mirror.pages())).collect();
    coherence.dma_mut().download(backend, heap, &closed)?;
    backend.device.retire(pages.base, pages.len)?;
    mirrors.into_iter().for_each(|mirror| heap.set_place(mirror, Place::Unexposed));
    unwatch(tx, backend, segment)
}

/// Stops taking faults in a watched segment, and forgets all that depended on its device pages.
pub fn unwatch(state: &mut State, backend: Backend<'_>, segment: Segment) -> Result<(), Error> {
    state.heap.set_backing(segment, Backing::None);
    state.coherence.forget(segment.span);
    state.placement.forget(segment);
    state.address_space.holes().note_unwatched(segment.span);
    Ok(backend.pages.unwatch(segment.span)?)
}

/// Demotes a segment that is plain host memory.
pub fn map_host(
    state: &mut State,
    backend: Backend<'_>,
    segment: Segment,
    reason: Reason,
) -> Result<(), Error> {
    register(backend, segment)?;
    state.heap.set_backing(segment, Backing::Host);
    state.holds.release_within(segment.span);
    for member in state.heap.members(segment.span).collect::<Vec<_>>() {
        state.heap.set_place(member, Place::Demoted);
        state.scan.note_demoted(member);
        backend.status.demoted.add(1);
    }
    backend.report(Event::Demoted(segment.span, reason));
    if state.placement.note_demotion(reason) {
        let bytes = state.heap.allocated_bytes(segment);
        let has_host_atomics = backend.device.has_host_atomics();
        backend.report(Event::FirstDemotion { bytes, reason, has_host_atomics });
    }
    Ok(())
}

/// Registers a segment's host pages with the GPU's driver, which pins only writable pages.
pub fn register(backend: Backend<'_>, segment: Segment) -> Result<(), Error> {
    let mut mapped = Ok(());
    let mut map = || mapped = backend.device.map_host(segment.body);
    backend.pages.while_writable(segment.body, &mut map)?;
    Ok(mapped?)
}
