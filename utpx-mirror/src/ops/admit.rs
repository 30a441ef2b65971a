//! Gets memory ready for GPU work. The cost follows the pages that the host has opened since the
//! last work, not the number or size of allocations.

use utpx_common::settings::Addressing;

use super::{demote, expose, search};
use crate::addr::{HostAddr, Span};
use crate::backend::{Access, Backend};
use crate::error::Error;
use crate::heap::{Allocation, Heap, Place};
use crate::locks::Transaction;
use crate::reason::Reason;
use crate::scan::Traversal;
use crate::state::State;

#[derive(Clone, Copy, Debug)]
pub enum Work<'a> {
    /// May use every allocation that the GPU was ever given. Under `rewrite`, it is now given
    /// those that these arguments point into; under `same`, it can reach them all.
    Kernel(&'a [HostAddr]),
    /// Uses these bytes and no others.
    Transfer(&'a [Operand]),
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub start: HostAddr,
    /// `None` stands for any part of the allocation.
    pub len: Option<u64>,
    pub access: Access,
}

/// Whether `prepare` would have nothing to do.
pub fn is_ready(state: &State, backend: Backend<'_>, work: Work<'_>) -> Result<bool, Error> {
    let State { heap, coherence, .. } = state;
    if let Work::Kernel(pointers) = work {
        search::credit(state, pointers);
    }
    let is_on_device = match work {
        // The usual launch under `rewrite`, with one look-up for each pointer and nothing to scan.
        Work::Kernel(pointers)
            if backend.addressing == Addressing::Rewrite
                && pointers.iter().all(|pointer| heap.device_address(*pointer).is_some()) =>
        {
            return Ok(!coherence.has_open_pages() && state.is_settled());
        }
        Work::Kernel(pointers) => {
            !coherence.has_open_pages() && unexposed(backend, heap, pointers).next().is_none()
        }
        Work::Transfer(operands) => operands.iter().try_fold(true, |ready, operand| {
            let (allocation, blocks) = locate(heap, operand)?;
            let conflicts = coherence.conflicting(operand.access).overlaps(blocks);
            Ok::<_, Error>(ready && allocation.place != Place::Unexposed && !conflicts)
        })?,
    };
    Ok(is_on_device
        && state.is_settled()
        && search::finds_nothing(state, backend, roots(backend, heap, work)))
}

pub fn prepare(tx: &mut Transaction<'_>, work: Work<'_>) -> Result<(), Error> {
    let backend = tx.backend();
    let State { readback, read_ahead, coherence, heap, holds, .. } = &mut **tx;
    readback.cancel();
    read_ahead.clear();
    coherence.write_back(backend, heap)?;
    holds.release_finished();
    if may_race_with_io(tx, backend, work) {
        demote::within(tx, backend.pages.arena(), Reason::UnseenIo)?;
    }
    match work {
        Work::Kernel(pointers) => {
            let starts = unexposed(backend, &tx.heap, pointers).collect();
            expose::allocations(tx, starts)?;
            claim(tx, backend.pages.arena(), Access::Write)?;
        }
        Work::Transfer(operands) => {
            for operand in operands {
                let (allocation, blocks) = locate(&tx.heap, operand)?;
                expose::allocations(tx, vec![allocation.span.start])?;
                claim(tx, blocks, operand.access)?;
            }
        }
    }
    limit_runs(tx, backend)?;
    let roots = roots(backend, &tx.heap, work);
    search::demote_reachable(tx, roots)
}

/// Gives the device all that is open and not held, if it lies in more runs than the host can keep.
pub fn limit_runs(state: &mut State, backend: Backend<'_>) -> Result<(), Error> {
    if state.coherence.run_count() <= backend.pages.max_runs() {
        return Ok(());
    }
    let kept = state.coherence.kept_open().runs().flat_map(|run| state.heap.members(run));
    for allocation in kept.filter(|it| !state.holds.overlaps(it.span)).collect::<Vec<_>>() {
        expose::in_watched_segment(state, backend, allocation)?;
    }
    let open = state.coherence.conflicting(Access::Write).runs();
    let runs = open.filter(|run| !state.holds.overlaps(*run)).collect();
    give_to_device(state, backend, runs, Access::Write)
}

/// Pinning a page for input makes it dirty, so only work that uploads or exposes has to ask.
fn may_race_with_io(state: &State, backend: Backend<'_>, work: Work<'_>) -> bool {
    let exposes = match work {
        Work::Kernel(pointers) => unexposed(backend, &state.heap, pointers).next().is_some(),
        Work::Transfer(_) => state.heap.has_unexposed(),
    };
    (exposes || state.coherence.has_dirty_pages()) && backend.pages.has_untracked_io()
}

/// Lets the GPU make `access` to the mirrored pages in `span`. Those that are held cannot be closed,
/// so their segments are demoted.
fn claim(tx: &mut Transaction<'_>, span: Span, access: Access) -> Result<(), Error> {
    let held = |state: &State| {
        state.coherence.conflicting(access).within(span).find(|run| state.holds.overlaps(*run))
    };
    if held(tx).is_some() {
        // The hold may well end during the wait that a demotion needs.
        tx.drain()?;
        tx.holds.release_finished();
        while let Some(run) = held(tx) {
            demote::within(tx, run, Reason::Held)?;
        }
    }
    let (backend, runs) = (tx.backend(), tx.coherence.conflicting(access).within(span).collect());
    give_to_device(tx, backend, runs, access)
}

fn give_to_device(
    state: &mut State,
    backend: Backend<'_>,
    runs: Vec<Span>,
    access: Access,
) -> Result<(), Error> {
    let uploaded = state.coherence.give_to_device(backend, &state.heap, runs, access)?;
    state.scan.note_uploaded(backend, &state.heap, &uploaded);
    Ok(())
}

/// Where the search for stored pointers starts.
fn roots(backend: Backend<'_>, heap: &Heap, work: Work<'_>) -> Traversal {
    match work {
        Work::Kernel(pointers) => {
            Traversal::from_arguments(backend.addressing, heap, pointers.iter().copied())
        }
        Work::Transfer(operands) => {
            let sources = operands.iter().filter(|operand| operand.access == Access::Read);
            Traversal::from_arguments(backend.addressing, heap, sources.map(|it| it.start))
        }
    }
}

/// The unexposed allocations that a kernel with these arguments is given.
fn unexposed(
    backend: Backend<'_>,
    heap: &Heap,
    pointers: &[HostAddr],
) -> impl Iterator<Item = HostAddr> {
    let all = (backend.addressing == Addressing::Same).then(|| heap.unexposed());
    let named = pointers.iter().filter_map(|pointer| heap.allocation_at(*pointer));
    let named = named.filter(|allocation| allocation.place == Place::Unexposed);
    all.into_iter().flatten().chain(named.map(|allocation| allocation.span.start))
}

/// The operand's allocation, and the blocks of it that the operand touches.
fn locate(heap: &Heap, operand: &Operand) -> Result<(Allocation, Span), Error> {
    let span = Span::at(operand.start, operand.len.unwrap_or(0));
    let allocation = heap.allocation_around(span).ok_or(Error::NotAllocated(span))?;
    Ok((allocation, operand.len.map_or(allocation.pages(), |_| allocation.blocks(span))))
}
