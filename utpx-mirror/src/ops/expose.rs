//! Exposing: an allocation gets device pages when the GPU is first given its address.

use super::demote;
use crate::addr::HostAddr;
use crate::backend::{Backend, Event};
use crate::error::Error;
use crate::heap::{Allocation, Backing, DevicePages, Place, Segment};
use crate::locks::Transaction;
use crate::placement::eviction_victim;
use crate::reason::Reason;
use crate::state::State;

/// Mirrors or demotes those of the allocations that are unexposed.
pub fn allocations(tx: &mut Transaction<'_>, starts: Vec<HostAddr>) -> Result<(), Error> {
    let backend = tx.backend();
    let mut newly_watched = Vec::new();
    let exposed = starts.into_iter().try_for_each(|start| {
        let unexposed = tx.heap.allocation_from(start).filter(|it| it.place == Place::Unexposed);
        let Some(allocation) = unexposed else { return Ok(()) };
        let segment = tx.heap.segment_of(allocation);
        if !segment.is_watched() {
            match device_pages(tx, segment)? {
                Ok(pages) => watch(tx, backend, segment, pages)?,
                Err(reason) => return demote::segment(tx, segment, reason),
            }
            newly_watched.push(segment);
        }
        in_watched_segment(tx, backend, allocation)
    });
    // Also after a failure: the other allocations of those slabs are still plain memory.
    let State { heap, coherence, .. } = &mut **tx;
    let members = newly_watched.into_iter().flat_map(|segment| heap.members(segment.span));
    for allocation in members.filter(|member| member.place == Place::Unexposed) {
        coherence.keep_open(backend.pages, allocation)?;
    }
    exposed
}

pub fn in_watched_segment(
    state: &mut State,
    backend: Backend<'_>,
    allocation: Allocation,
) -> Result<(), Error> {
    let segment = state.heap.segment_of(allocation);
    let pages = segment.device_pages().expect("a watched segment has device pages");
    state.coherence.track(backend.pages, allocation)?;
    let at = pages.at + (allocation.span.start - segment.span.start);
    state.heap.set_place(allocation, Place::Mirrored(at));
    backend.report(Event::Exposed(allocation.span));
    Ok(())
}

/// Device pages for a segment that is not watched, or the reason to demote it instead.
fn device_pages(
    tx: &mut Transaction<'_>,
    segment: Segment,
) -> Result<Result<DevicePages, Reason>, Error> {
    let backend = tx.backend();
    // Even watching it would close a held page that has not been touched yet.
    if tx.holds.overlaps(segment.span) {
        return Ok(Err(Reason::Held));
    }
    if !tx.address_space.holes().can_watch(backend.pages, segment.span) {
        return Ok(Err(Reason::Scattered));
    }
    if let Backing::Reserved(pages) = segment.backing {
        return Ok(Ok(pages));
    }
    loop {
        if let Some(pages) = tx.address_space.allocate_device_pages(backend, segment)? {
            return Ok(Ok(pages));
        }
        // Only pages that are not in use yet make way.
        match eviction_victim(tx.heap.segments(), 0).filter(|victim| !victim.is_watched()) {
            Some(victim) => demote::unmirror(tx, victim)?,
            None => return Ok(Err(Reason::DeviceFull)),
        }
    }
}

fn watch(
    state: &mut State,
    backend: Backend<'_>,
    segment: Segment,
    device_pages: DevicePages,
) -> Result<(), Error> {
    let pages = backend.pages;
    pages.stop_prefault(segment.span)?;
    pages.watch(segment.span, pages.max_runs().saturating_sub(state.coherence.run_count()))?;
    state.heap.set_backing(segment, Backing::Device(device_pages));
    Ok(state.address_space.holes().watch_beside(pages, segment.span)?)
}
