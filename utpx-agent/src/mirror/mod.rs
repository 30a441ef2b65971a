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
//! takes the gate exclusively and waits for all admitted work before it opens anything.
//!
//! Nothing here touches the program's view of the arena, so a thread that holds the gate never faults.

#![forbid(unsafe_code)]

mod admit;
pub mod arguments;
mod backend;
mod demote;
mod fault;
mod free_list;
mod heap;
mod interest;
mod placement;
mod reach;
mod spans;
mod state;
#[cfg(test)]
mod tests;
mod transfer;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use utpx_common::settings::Addressing;
use utpx_common::status::Status;

pub use self::admit::{Operand, Work};
pub use self::backend::*;
pub use self::demote::Reason;
pub use self::interest::Interest;
pub use self::placement::KEPT_BITS;
use self::reach::Walk;
use self::state::State;
use crate::addr::{AliasAddr, HostAddr, Span};
use crate::sys;

/// How long a thread gets to use the page that it faulted on before another thread's work closes
/// it again. Without this, a thread that launches without pause would starve it.
const GRACE: Duration = Duration::from_micros(200);
/// The most that work waits for threads that keep faulting.
const MAX_YIELD: Duration = Duration::from_millis(2);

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
}

/// One allocation, as the program sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub span: Span,
    /// Never reused.
    pub id: u64,
}

pub struct Mirror<D, P> {
    gate: RwLock<State<D, P>>,
    arena: Span,
    addressing: Addressing,
    in_use: AtomicBool,
}

/// Holds the gate open. Queue the work, tell the device of it, then drop this.
pub struct Admitted<'a, D, P>(RwLockReadGuard<'a, State<D, P>>);

impl<D: Device, P: HostPages> Mirror<D, P> {
    pub fn new(
        device: D,
        pages: P,
        small: &'static dyn SmallAllocations,
        addressing: Addressing,
        status: &'static Status,
    ) -> Self {
        Mirror {
            arena: pages.arena(),
            gate: RwLock::new(State::new(device, pages, small, addressing, status)),
            addressing,
            in_use: AtomicBool::new(false),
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
        self.in_use.load(Ordering::Acquire)
    }

    /// `None` when the arena has no room, or `accept` refuses. `accept` runs with the gate held
    /// exclusively, and is told whether other allocations exist.
    pub fn allocate(
        &self,
        len: u64,
        accept: impl FnOnce(bool) -> bool,
    ) -> Result<Option<HostAddr>, Error> {
        self.change(|state| {
            if accept(!state.allocations.is_empty()) { state.allocate(len) } else { Ok(None) }
        })
    }

    /// Waits for admitted work, as the runtimes' own free does.
    pub fn free(&self, start: HostAddr) -> Result<(), Error> {
        self.change(|state| state.free(start))
    }

    /// Runs `decide` with the gate held exclusively, and frees every allocation if it says so. No
    /// admitted work may be running by then.
    pub fn free_all_if(&self, decide: impl FnOnce() -> bool) -> Result<(), Error> {
        self.change(|state| if decide() { state.free_all() } else { Ok(()) })
    }

    pub fn find(&self, addr: HostAddr) -> Option<Found> {
        if !self.arena.contains(addr) {
            return None;
        }
        let state = self.shared();
        let allocation = state.allocation_at(addr).filter(|found| found.span.contains(addr))?;
        Some(Found { span: allocation.span, id: allocation.id })
    }

    /// Puts the memory that `work` may use on the device.
    pub fn admit(&self, work: Work<'_>) -> Result<Admitted<'_, D, P>, Error> {
        let state = self.shared();
        if state.is_ready(work)? {
            return Ok(Admitted(state));
        }
        drop(state);
        let mut state = self.exclusive_after_grace();
        state.prepare(work)?;
        Ok(Admitted(RwLockWriteGuard::downgrade(state)))
    }

    /// If the host has the newest copy of all of `span`, calls `read` for each piece in turn, with
    /// its offset, its address in the alias and its length, until one returns false.
    pub fn read_on_host(
        &self,
        span: Span,
        mut read: impl FnMut(u64, AliasAddr, u64) -> bool,
    ) -> bool {
        let state = self.shared();
        let Some(pieces) = state.host_pieces(span) else { return false };
        for piece in pieces {
            if !read(piece.start - span.start, state.pages.alias(piece.start), piece.len()) {
                break;
            }
        }
        true
    }

    pub fn fault(&self, fault: Fault) -> Result<(), Error> {
        self.exclusive().serve(fault)
    }

    /// The GPU is about to be given memory that holds these words, untranslated.
    pub fn reveal(&self, found: Vec<HostAddr>) -> Result<(), Error> {
        if self.shared().finds_nothing(Walk::from_memory(found.clone())) {
            return Ok(());
        }
        self.exclusive().demote_reached(Walk::from_memory(found))
    }

    pub fn demote_all(&self, reason: Reason) -> Result<(), Error> {
        self.exclusive().demote_all(reason)
    }

    /// Gives up the largest piece of device memory, if giving up all of it would free `needed`
    /// bytes. Returns whether it did.
    pub fn make_room(&self, needed: u64) -> Result<bool, Error> {
        self.exclusive().make_room(needed)
    }

    fn change<T>(&self, change: impl FnOnce(&mut State<D, P>) -> T) -> T {
        let mut state = self.exclusive();
        let result = change(&mut state);
        self.in_use.store(!state.allocations.is_empty(), Ordering::Release);
        result
    }

    fn exclusive_after_grace(&self) -> RwLockWriteGuard<'_, State<D, P>> {
        let mut since = None;
        loop {
            let state = self.exclusive();
            let recent = state.last_fault.filter(|(_, at)| at.elapsed() < GRACE);
            if recent.is_none_or(|(thread, _)| thread == sys::thread_id())
                || since.get_or_insert_with(Instant::now).elapsed() > MAX_YIELD
            {
                return state;
            }
            // One instruction can need two pages, so further faults must be served meanwhile.
            drop(state);
            std::thread::sleep(GRACE);
        }
    }

    // A panic ends the process before anyone can meet the poisoned lock.
    fn shared(&self) -> RwLockReadGuard<'_, State<D, P>> {
        self.gate.read().expect("the gate is not poisoned")
    }

    // std's lock makes new readers wait for a waiting writer, which gives faults priority.
    fn exclusive(&self) -> RwLockWriteGuard<'_, State<D, P>> {
        self.gate.write().expect("the gate is not poisoned")
    }
}

impl<D: Device, P: HostPages> Admitted<'_, D, P> {
    /// The address that the GPU must use for `word`: `word` itself, unless it points into a
    /// mirror or just past one.
    pub fn translate(&self, word: u64) -> u64 {
        self.0.device_address(HostAddr(word)).map_or(word, |addr| addr.0)
    }
}
