//! The mirror: host pages and device pages for each managed allocation, kept coherent.
//!
//! A page of an allocation that the GPU can reach is in one of three states:
//!
//! | State  | Newest copy | On the host     | Recorded in          |
//! |--------|-------------|-----------------|----------------------|
//! | Host   | host        | writable        | `open` and `dirty`   |
//! | Shared | both        | write-protected | `open`               |
//! | Device | device      | closed          | neither              |
//!
//! The invariant: GPU work that may still be running writes only Device pages, and reads no Host
//! page. Work is admitted once that holds, and keeps the gate shared until it is queued. A fault
//! takes the gate exclusively and waits for all admitted work before it opens anything. The one
//! exception is a host function's fault, which `loan` serves.
//!
//! Nothing here touches the program's view of the arena, so a thread that holds the gate never faults.

#![forbid(unsafe_code)]

pub mod addr;
mod admit;
mod admitted;
mod ahead;
pub mod arguments;
mod atomics;
mod backend;
mod churn;
mod demote;
mod environment;
mod extents;
mod fault;
mod filter;
mod free_list;
mod gate;
mod habit;
mod heap;
mod hold;
mod holes;
mod loan;
mod mappings;
mod placement;
mod reach;
mod snapshot;
mod spans;
mod state;
#[cfg(test)]
mod tests;
mod thrash;
mod transfer;
mod whole;

use std::time::Instant;

use utpx_common::settings::Addressing;
use utpx_common::status::Status;

pub use self::admit::{Operand, Work};
pub use self::admitted::Admitted;
pub use self::backend::*;
use self::churn::Delay;
pub use self::demote::Reason;
pub use self::environment::{Environment, Event};
pub use self::filter::AddressFilter;
use self::gate::Gate;
pub use self::habit::{MAX_READBACK, ReadbackId};
pub use self::hold::{Finished, HoldId};
pub use self::placement::KEPT_BITS;
pub use self::reach::MAX_RESCANNED;
use self::reach::Walk;
pub use self::spans::SpanSet;
use self::state::{Place, State};
use crate::addr::{AliasAddr, HostAddr, Span};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing is lost: the host's data stays where it is.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// The pages' protection is now unknown, so the program must not go on.
    #[error(transparent)]
    Pages(#[from] PagesError),
    #[error("{0:?} is not within a managed allocation")]
    NotAllocated(Span),
    /// Never leaves this module; see `Gate::change`.
    #[error("GPU work may still be running")]
    Busy,
}

/// One allocation, as the program sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllocationInfo {
    pub span: Span,
    /// Never reused.
    pub id: u64,
    pub demoted: bool,
}

pub struct Mirror<D, P> {
    gate: Gate<D, P>,
    arena: Span,
    addressing: Addressing,
}

impl<D: Device, P: HostPages> Mirror<D, P> {
    pub fn new(
        device: D,
        pages: P,
        small: &'static dyn UnmirroredMemory,
        addressing: Addressing,
        status: &'static Status,
        environment: &'static dyn Environment,
    ) -> Self {
        let arena = pages.arena();
        Mirror {
            gate: Gate::new(State::new(device, pages, small, addressing, status, environment)),
            arena,
            addressing,
        }
    }

    pub fn addressing(&self) -> Addressing {
        self.addressing
    }

    /// Where all mirrored memory lies. Testing an address against it takes no lock.
    pub fn arena(&self) -> Span {
        self.arena
    }

    /// Whether there is any allocation. While there is none, work needs no admission.
    pub fn in_use(&self) -> bool {
        self.gate.in_use()
    }

    /// `None` when the arena has no room, or `accept` refuses. `accept` runs with the gate held
    /// exclusively, and is told whether other allocations exist.
    pub fn allocate(
        &self,
        len: u64,
        accept: impl FnOnce(bool) -> bool,
    ) -> Result<Option<HostAddr>, Error> {
        let exclusive = self.gate.exclusive();
        if !accept(self.in_use()) {
            return Ok(None);
        }
        self.gate.change(&exclusive, |state| state.limit_runs().and_then(|()| state.allocate(len)))
    }

    /// Waits for admitted work, as the runtimes' own free does.
    pub fn free(&self, start: HostAddr) -> Result<(), Error> {
        self.change(|state| state.free(start))
    }

    /// Runs `decide` with the gate held exclusively, and frees every allocation if it says so. No
    /// admitted work may be running by then.
    pub fn free_all_if(&self, decide: impl FnOnce() -> bool) -> Result<(), Error> {
        let _exclusive = self.gate.exclusive();
        if decide() { self.gate.write(State::free_all) } else { Ok(()) }
    }

    pub fn find(&self, addr: HostAddr) -> Option<AllocationInfo> {
        if !self.arena.contains(addr) {
            return None;
        }
        let allocation =
            self.gate.read().allocation_at(addr).filter(|found| found.span.contains(addr))?;
        Some(AllocationInfo {
            span: allocation.span,
            id: allocation.id,
            demoted: allocation.place == Place::Demoted,
        })
    }

    /// If the host has the newest copy of all of `span`, calls `read` for each piece in turn, with
    /// its offset, its address in the alias and its length, until one returns false.
    pub fn read_on_host(
        &self,
        span: Span,
        mut read: impl FnMut(u64, AliasAddr, u64) -> bool,
    ) -> bool {
        let _shared = self.gate.shared();
        let state = self.gate.read();
        let Some(pieces) = state.host_pieces(span) else { return false };
        let alias = state.pages.alias(span.start);
        drop(state);
        for piece in pieces {
            let offset = piece.start - span.start;
            if !read(offset, alias + offset, piece.len()) {
                break;
            }
        }
        true
    }

    /// Returns whether the address is one that the program may use.
    pub fn fault(&self, fault: Fault) -> Result<bool, Error> {
        let start = Instant::now();
        let exclusive = self.gate.exclusive();
        let closed_by_another = self.gate.read().last_closer != fault.thread;
        let stalled = closed_by_another && self.gate.device().is_busy();
        let may_demote =
            closed_by_another && self.gate.write(|state| state.may_demote_for(fault, stalled));
        let ours = self.gate.change(&exclusive, |state| state.serve(fault, false))?;
        let delay = Delay { start, end: Instant::now(), stalled, kernels: self.gate.kernels() };
        let suffers = |state: &mut State<D, P>| {
            (stalled && state.thrashes(fault.addr, start, delay.end))
                || state.churns(fault.addr, delay)
        };
        if may_demote && self.gate.write(suffers) {
            self.gate.change(&exclusive, |state| state.demote_at(fault.addr, Reason::Thrashing))?;
        }
        Ok(ours)
    }

    /// The same for a thread that is running a host function.
    pub fn fault_in_host_function(&self, fault: Fault) -> Result<bool, Error> {
        self.gate.write(|state| {
            self.gate.expect_loan(state);
            state.serve(fault, true)
        })
    }

    /// Fetches a piece that a scan is about to need, unless the gate or the GPU is in use.
    /// Returns whether to call again.
    pub fn read_ahead(&self) -> Result<bool, PagesError> {
        if self.gate.read().ahead.is_empty() {
            return Ok(false);
        }
        let idle = self.gate.try_exclusive().filter(|_| !self.gate.device().is_busy());
        match idle.map(|exclusive| self.gate.change(&exclusive, State::read_ahead)) {
            Some(Ok(())) => return Ok(true),
            Some(Err(Error::Pages(error))) => return Err(error),
            // A fault meets the device's error again, if the host does come that far.
            Some(Err(_)) | None => self.gate.write(|state| state.ahead.clear()),
        }
        Ok(false)
    }

    /// Whether `before_wait` may have anything to do. It takes no lock.
    pub fn expects_readback(&self) -> bool {
        self.gate.expects_readback()
    }

    /// The program is about to wait. `covers_all` says, with the gate closed, whether the wait is for
    /// all admitted work and for what `Device::peek` would queue behind it.
    pub fn before_wait(&self, covers_all: impl FnOnce() -> bool) -> Option<ReadbackId> {
        let _exclusive = self.gate.try_exclusive()?;
        if covers_all() {
            return self.gate.write(State::before_wait);
        }
        self.gate.write(State::miss_wait);
        None
    }

    /// The wait has succeeded: opens the pages that the host is expected to use now.
    pub fn after_wait(&self, readback: ReadbackId) -> Result<(), Error> {
        let Some(_exclusive) = self.gate.try_exclusive() else { return Ok(()) };
        self.gate.write(|state| state.after_wait(readback))
    }

    /// Whether `recall` has anything to do.
    pub fn has_shadow_copies(&self) -> bool {
        self.gate.has_shadow_copies()
    }

    /// Takes back the pages that host functions have borrowed, with what they wrote.
    pub fn write_back(&self) -> Result<(), Error> {
        self.gate.write(State::write_back)
    }

    /// `None` if there is nothing to hold.
    pub fn hold(
        &self,
        start: HostAddr,
        len: Option<u64>,
        access: Access,
    ) -> Result<Option<HoldId>, Error> {
        self.change(|state| state.limit_runs().and_then(|()| state.hold(start, len, access)))
    }

    pub fn release(&self, hold: HoldId) {
        self.gate.write(|state| state.holds.remove(&hold));
    }

    /// The program itself has asked for this hold.
    pub fn make_explicit(&self, hold: HoldId) {
        self.gate.write(|state| state.holds.get_mut(&hold).map(|held| held.is_explicit = true));
    }

    pub fn is_held_explicitly(&self, addr: HostAddr) -> bool {
        self.gate.read().holds.values().any(|held| held.is_explicit_at(addr))
    }

    /// Releases the hold once `is_finished` says so.
    pub fn release_when(&self, hold: HoldId, is_finished: Finished) {
        self.gate.write(|state| state.release_when(hold, is_finished));
    }

    /// The GPU is about to be given memory that holds these words, untranslated.
    pub fn note_stored_pointers(&self, found: Vec<HostAddr>) -> Result<(), Error> {
        if self.gate.read().finds_nothing(Walk::from_memory(found.clone())) {
            return Ok(());
        }
        let mut found = Some(found);
        self.change(|state| {
            state.revealed.extend(found.take().into_iter().flatten());
            state.demote_reached(Walk::default())
        })
    }

    /// Demotes every allocation that `span` touches.
    pub fn demote(&self, span: Span, reason: Reason) -> Result<(), Error> {
        self.change(|state| state.demote_within(span, reason))
    }

    /// Gives up the largest piece of device memory, if giving up all of it would free `needed`
    /// bytes. Returns whether it did.
    pub fn evict(&self, needed: u64) -> Result<bool, Error> {
        self.change(|state| state.evict(needed))
    }

    fn change<T>(
        &self,
        change: impl FnMut(&mut State<D, P>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.gate.change(&self.gate.exclusive(), change)
    }
}
