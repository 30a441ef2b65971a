//! Serves the host's access to a page that is closed or write-protected.

use super::{admit, demote, fetch};
use crate::addr::{HostAddr, Span};
use crate::backend::{Access, Backend, Event, Fault};
use crate::coherence::FaultPlan;
use crate::error::Error;
use crate::heap::Allocation;
use crate::locks::Transaction;
use crate::placement::{Contention, FaultDelay};
use crate::prefetch::ReadAhead;
use crate::reason::Reason;
use crate::state::State;

/// Returns whether the address is one that the program may use.
pub fn serve(tx: &mut Transaction<'_>, fault: Fault) -> Result<bool, Error> {
    let (backend, page) = (tx.backend(), fault.addr.page());
    backend.report(Event::Fault(fault));
    admit::limit_runs(tx, backend)?;
    match tx.heap.mirror_around(page) {
        Some(allocation) => serve_mirrored(tx, allocation, page, backend.granted(fault.access))?,
        None => serve_unmirrored(tx, backend, page)?,
    }
    Ok(finish(tx, fault))
}

/// The same for a thread that is running a host function.
pub fn serve_in_host_function(
    state: &mut State,
    backend: Backend<'_>,
    fault: Fault,
) -> Result<bool, Error> {
    let page = fault.addr.page();
    backend.report(Event::Fault(fault));
    match state.heap.mirror_around(page) {
        Some(allocation) => {
            state.coherence.open_shadow_copy(backend, &state.heap, allocation, page)?
        }
        None => serve_unmirrored(state, backend, page)?,
    }
    Ok(finish(state, fault))
}

fn serve_mirrored(
    tx: &mut Transaction<'_>,
    allocation: Allocation,
    page: Span,
    access: Access,
) -> Result<(), Error> {
    let backend = tx.backend();
    if let Some(allowed) = tx.coherence.allowed(page, access) {
        return Ok(tx.coherence.reopen(backend.pages, page, allowed)?);
    }
    let drained = tx.drain()?;
    let (window, access) = match tx.coherence.plan_fault(allocation, page, access) {
        FaultPlan::MakeDirty(window) => {
            fetch::make_dirty(tx, backend, drained, window)?;
            (window, access)
        }
        FaultPlan::Fetch(window, access) => {
            let urgent = ReadAhead::urgent_part(window, page.start);
            fetch::fetch(tx, backend, drained, urgent, access)?;
            tx.read_ahead.schedule(window, urgent, access);
            (window, access)
        }
    };
    // Anything longer is a sequential scan.
    let block = allocation.blocks(page);
    if block.covers(window) {
        tx.readback.note_fault(page, block, access);
    }
    Ok(())
}

fn serve_unmirrored(state: &mut State, backend: Backend<'_>, page: Span) -> Result<(), Error> {
    if state.heap.segment_at(page.start).is_some_and(|segment| segment.is_watched()) {
        // Padding, or an unexposed page that the kernel unmapped: there is nothing to fetch.
        return Ok(state.coherence.reopen(backend.pages, page, Access::Write)?);
    }
    // A use after free, or freed or demoted since the fault was reported.
    state.address_space.holes().unmerge_at(backend.pages, page.start)?;
    Ok(backend.pages.wake(page)?)
}

fn finish(state: &mut State, fault: Fault) -> bool {
    state.grace.note_fault(fault.thread);
    state.heap.segment_at(fault.addr).is_some()
}

/// Whether a fault on a page that another thread's work has closed may count towards a demotion.
/// It is not served yet, and has `stalled` if the GPU is busy.
pub fn counts_as_thrashing(
    state: &mut State,
    backend: Backend<'_>,
    fault: Fault,
    stalled: bool,
) -> bool {
    let page = fault.addr.page();
    let Some(allocation) = state.heap.mirror_around(page) else { return false };
    let writes = backend.granted(fault.access) == Access::Write;
    backend.device.has_host_atomics()
        || state.placement.rules_out_atomics(
            state.heap.segment_of(allocation),
            Contention { block: allocation.blocks(page), writes, stalled },
            || backend.pages.is_atomic(fault) == Some(true),
        )
}

/// Gives the policy the delay of such a fault, and demotes its segment if the policy says so.
pub fn demote_if_thrashing(
    tx: &mut Transaction<'_>,
    addr: HostAddr,
    delay: FaultDelay,
) -> Result<(), Error> {
    let Some(segment) = tx.heap.segment_at(addr).filter(|it| it.is_watched()) else {
        return Ok(());
    };
    let bytes = tx.heap.allocated_bytes(segment);
    // A graph that stores the device's addresses would fault on them afterwards.
    if tx.placement.is_thrashing(segment, bytes, delay) && !tx.backend().device.may_keep_addresses()
    {
        demote::segment(tx, segment, Reason::Thrashing)?;
    }
    Ok(())
}
