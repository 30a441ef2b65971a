//! Allocates and frees managed memory in the arena.

use super::{admit, demote, mappings};
use crate::addr::{GRANULE, HostAddr, PAGE, Span};
use crate::backend::{Access, Backend, Event};
use crate::error::Error;
use crate::heap::{Allocation, Backing, Place, SLAB_LIMIT, Segment};
use crate::locks::Transaction;
use crate::state::State;

/// Returns `None` if the arena has no room.
pub fn allocate(
    state: &mut State,
    backend: Backend<'_>,
    len: u64,
) -> Result<Option<HostAddr>, Error> {
    admit::limit_runs(state, backend)?;
    if len > backend.pages.arena().len() {
        return Ok(None);
    }
    let Some(start) = find_room(state, backend, len)? else { return Ok(None) };
    let allocation = state.heap.insert(Span::at(start, len));
    if state.heap.segment_of(allocation).is_watched() {
        state.coherence.keep_open(backend.pages, allocation)?;
    } else {
        backend.pages.start_prefault(allocation.pages());
    }
    backend.status.mirrored.add(1);
    backend.status.mirrored_bytes.add(len);
    backend.report(Event::Allocated(allocation.span));
    Ok(Some(start))
}

fn find_room(state: &mut State, backend: Backend<'_>, len: u64) -> Result<Option<HostAddr>, Error> {
    let State { heap, address_space, .. } = state;
    let with_guard = len.next_multiple_of(PAGE) + PAGE;
    let in_slab = len < SLAB_LIMIT;
    if in_slab && let Some(start) = heap.take_from_slabs(with_guard) {
        return Ok(Some(start));
    }
    let (total, body) = if in_slab { (GRANULE, GRANULE) } else { (with_guard, len) };
    let Some(segment) = address_space.add_segment(backend, total, body)? else { return Ok(None) };
    heap.insert_segment(segment);
    Ok(Some(if in_slab { heap.start_slab(segment, with_guard) } else { segment.span.start }))
}

/// The allocation is freed even when the result is the error of earlier GPU work.
pub fn free(tx: &mut Transaction<'_>, start: HostAddr) -> Result<(), Error> {
    let backend = tx.backend();
    let allocation =
        tx.heap.allocation_from(start).ok_or(Error::NotAllocated(Span::at(start, 0)))?;
    let drained = tx.drain()?;
    tx.heap.remove(allocation);
    forget(tx, allocation.with_guard());
    backend.report(Event::Freed(allocation.span));

    let segment = tx.heap.segment_of(allocation);
    if tx.heap.members(segment.span).next().is_none() {
        remove_segment(tx, backend, segment)?;
    } else if segment.backing != Backing::Host {
        return_to_slab(tx, backend, allocation, segment)?;
    }
    Ok(drained.check()?)
}

/// No admitted work may be running.
pub fn free_all(state: &mut State, backend: Backend<'_>) -> Result<(), Error> {
    let arena = backend.pages.arena();
    state.heap.remove_allocations();
    state.coherence.drop_shadow_copies();
    forget(state, arena);
    state.heap.segments_in(arena).into_iter().try_for_each(|it| remove_segment(state, backend, it))
}

/// The allocations in `span` are freed.
fn forget(state: &mut State, span: Span) {
    state.holds.release_within(span);
    state.overrides.set_wiped_on_fork(span, false);
    state.coherence.forget(span);
    state.readback.forget(span);
    state.scan.forget(span);
}

/// Makes a freed allocation's pages zero and writable again.
fn return_to_slab(
    state: &mut State,
    backend: Backend<'_>,
    allocation: Allocation,
    slab: Segment,
) -> Result<(), Error> {
    let span = allocation.with_guard();
    if slab.is_watched() {
        backend.pages.close(span)?;
    }
    mappings::permit_in_segment(state, backend, span, Some(Access::Write))?;
    backend.pages.discard(span)?;
    if let Place::Mirrored(device) = allocation.place {
        backend.device.zero(device, allocation.pages().len())?;
        backend.device.finish()?;
    }
    state.heap.return_to_slab(span);
    Ok(())
}

fn remove_segment(state: &mut State, backend: Backend<'_>, segment: Segment) -> Result<(), Error> {
    let unpinned = state.coherence.dma_mut().unpin(backend, segment.span);
    if segment.is_watched() {
        demote::unwatch(state, backend, segment)?;
    }
    state.heap.remove_segment(segment);
    state.overrides.set_remapped(segment.span, false);
    let released = match segment.backing {
        Backing::None => Ok(()),
        Backing::Reserved(pages) | Backing::Device(pages) => {
            backend.device.release(pages.base, pages.len)
        }
        Backing::Host => backend.device.unmap_host(segment.span.start),
    };
    backend.pages.stop_prefault(segment.span)?;
    state.address_space.holes().punch(backend.pages, segment.span)?;
    match unpinned.and(released) {
        Ok(()) => state.address_space.recycle(segment.span),
        // The GPU may still map the old pages there, so the addresses are never used again.
        Err(error) => backend.report(Event::Retired(segment.span, error)),
    }
    Ok(())
}
