//! [`Mirror`]: the crate's interface. Each method takes the locks that it needs, and calls `ops`.

use std::sync::RwLockWriteGuard;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use utpx_common::settings::Addressing;
use utpx_common::status::Status;

use crate::addr::{AliasAddr, HostAddr, Span};
use crate::backend::{Access, Backend, Device, Environment, Fault, HostPages, UnmirroredMemory};
use crate::error::{Error, PagesError};
use crate::grace::{GRACE_PERIOD, MAX_YIELD};
use crate::heap::Place;
use crate::holds::{Finished, HoldId};
use crate::locks::{Exclusive, Locks, Shared, StateGuard, Transaction};
use crate::ops::admit::{self, Work};
use crate::ops::{alloc, demote, fault, fork, hold, mappings, prefetch, search};
use crate::placement::FaultDelay;
use crate::prefetch::ReadbackId;
use crate::reason::Reason;
use crate::scan::Traversal;
use crate::state::State;

/// One allocation, as the program sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AllocationInfo {
    pub span: Span,
    /// Never reused.
    pub id: u64,
    pub demoted: bool,
}

/// Holds the submission lock shared. Enqueue the work, make sure that [`Device::wait_for_program`]
/// covers it, then drop this.
pub struct Admitted<'a, D, P> {
    mirror: &'a Mirror<D, P>,
    _shared: Shared<'a>,
}

impl<D, P> Admitted<'_, D, P> {
    /// The address that the GPU must use for `pointer`: itself, unless addressing is `rewrite` and
    /// it points into a mirror or just past one.
    pub fn translate(&self, pointer: u64) -> u64 {
        let Mirror { locks, addressing, .. } = self.mirror;
        let rewrites = *addressing == Addressing::Rewrite;
        let device = rewrites.then(|| locks.read().heap.device_address(HostAddr(pointer)));
        device.flatten().map_or(pointer, |addr| addr.0)
    }
}

/// All the mirrors of one device.
pub struct Mirror<D, P> {
    locks: Locks,
    /// The kernels admitted, roughly: threads that launch at once may count as one.
    kernels: AtomicU64,
    arena: Span,
    addressing: Addressing,
    device: D,
    pages: P,
    unmirrored: &'static dyn UnmirroredMemory,
    environment: &'static dyn Environment,
    status: &'static Status,
}

impl<D: Device, P: HostPages> Mirror<D, P> {
    pub fn new(
        device: D,
        pages: P,
        unmirrored: &'static dyn UnmirroredMemory,
        addressing: Addressing,
        status: &'static Status,
        environment: &'static dyn Environment,
    ) -> Self {
        let locks = Locks::new(State::new(&device, &pages));
        let (kernels, arena) = (AtomicU64::new(0), pages.arena());
        Mirror { locks, kernels, arena, addressing, device, pages, unmirrored, environment, status }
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
        self.locks.in_use()
    }

    pub fn find(&self, addr: HostAddr) -> Option<AllocationInfo> {
        if !self.arena.contains(addr) {
            return None;
        }
        let found =
            self.locks.read().heap.allocation_at(addr).filter(|it| it.span.contains(addr))?;
        Some(AllocationInfo {
            span: found.span,
            id: found.id,
            demoted: found.place == Place::Demoted,
        })
    }

    pub fn allocations(&self) -> Vec<Span> {
        self.locks.read().heap.allocations().map(|it| it.span).collect()
    }

    /// `None` when the arena has no room, or `accept` refuses. `accept` runs with the submission
    /// lock held exclusively, and is told whether other allocations exist.
    pub fn allocate(
        &self,
        len: u64,
        accept: impl FnOnce(bool) -> bool,
    ) -> Result<Option<HostAddr>, Error> {
        let _exclusive = self.exclusive();
        if !accept(self.in_use()) {
            return Ok(None);
        }
        alloc::allocate(&mut self.write(), self.backend(), len)
    }

    /// Waits for admitted work, as the runtimes' own free does.
    pub fn free(&self, start: HostAddr) -> Result<(), Error> {
        alloc::free(&mut self.begin(&self.exclusive()), start)
    }

    /// The same, unless the submission lock or the GPU is in use. Returns whether it did.
    pub fn free_if_idle(&self, start: HostAddr) -> Result<bool, Error> {
        let idle = self.locks.try_exclusive().filter(|_| !self.device.is_busy());
        idle.map_or(Ok(false), |it| alloc::free(&mut self.begin(&it), start).map(|()| true))
    }

    /// Runs `decide` with the submission lock held exclusively, and frees every allocation if it
    /// says so. No admitted work may be running by then.
    pub fn free_all_if(&self, decide: impl FnOnce() -> bool) -> Result<(), Error> {
        let _exclusive = self.exclusive();
        if decide() { alloc::free_all(&mut self.write(), self.backend()) } else { Ok(()) }
    }

    /// Puts the memory that `work` may use on the device. Work that finds it there takes the
    /// submission lock shared and changes nothing.
    #[inline]
    pub fn admit(&self, work: Work<'_>) -> Result<Admitted<'_, D, P>, Error> {
        let admitted = |_shared| Admitted { mirror: self, _shared };
        let shared = self.locks.shared();
        if let Work::Kernel(_) = work {
            self.kernels.store(self.kernels.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
            if self.addressing == Addressing::Same && self.locks.is_all_on_device(&shared) {
                return Ok(admitted(shared));
            }
        }
        if admit::is_ready(&self.locks.read(), self.backend(), work)? {
            return Ok(admitted(shared));
        }
        drop(shared);
        self.prepare(work).map(admitted)
    }

    #[inline(never)]
    fn prepare(&self, work: Work<'_>) -> Result<Shared<'_>, Error> {
        let thread = self.environment.thread_id();
        let exclusive = self.exclusive_after_grace(thread);
        self.within_search_budget(&exclusive, |tx| {
            tx.grace.note_work(thread);
            admit::prepare(tx, work)
        })?;
        Ok(RwLockWriteGuard::downgrade(exclusive))
    }

    /// Runs an operation that may search for stored pointers. If those searches have cost too much,
    /// the mirrors are given up as soon as the device is idle, before the operation or after it.
    fn within_search_budget(
        &self,
        exclusive: &Exclusive<'_>,
        operation: impl FnOnce(&mut Transaction<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // Returns whether a busy device stood in the way. That is not asked under the state lock.
        let try_to_give_up = || {
            let is_over_budget = search::is_over_budget(&self.locks.read());
            if is_over_budget && !self.device.is_busy() {
                return search::give_up(&mut self.begin(exclusive)).map(|()| false);
            }
            Ok(is_over_budget)
        };
        try_to_give_up()?;
        operation(&mut self.begin(exclusive))?;
        if try_to_give_up()? {
            // The GPU had work all through the search, which therefore delayed nothing.
            self.locks.read().placement.search_budget().forgive();
        }
        Ok(())
    }

    fn exclusive_after_grace(&self, thread: u32) -> Exclusive<'_> {
        let mut since = None;
        loop {
            let exclusive = self.exclusive();
            if !self.locks.read().grace.must_yield(thread)
                || since.get_or_insert_with(Instant::now).elapsed() > MAX_YIELD
            {
                return exclusive;
            }
            // One instruction can need two pages, so further faults must be served meanwhile.
            drop(exclusive);
            std::thread::sleep(GRACE_PERIOD);
        }
    }

    /// Returns whether the address is one that the program may use.
    pub fn fault(&self, fault: Fault) -> Result<bool, Error> {
        let start = Instant::now();
        let exclusive = self.exclusive();
        let is_contended = self.locks.read().grace.closed_by_another(fault.thread);
        // Not under the state lock: the driver may make the query wait behind a host function.
        let stalled = is_contended && self.device.is_busy();
        let mut tx = self.begin(&exclusive);
        let counts =
            is_contended && fault::counts_as_thrashing(&mut tx, self.backend(), fault, stalled);
        let is_valid = fault::serve(&mut tx, fault)?;
        if counts {
            let kernels = self.kernels.load(Ordering::Relaxed);
            let delay = FaultDelay { start, end: Instant::now(), stalled, kernels };
            fault::demote_if_thrashing(&mut tx, fault.addr, delay)?;
        }
        Ok(is_valid)
    }

    /// The same for a thread that is running a host function, which gets a shadow copy.
    pub fn fault_in_host_function(&self, fault: Fault) -> Result<bool, Error> {
        let mut state = self.locks.write_in_host_function(self.backend());
        fault::serve_in_host_function(&mut state, self.backend(), fault)
    }

    /// Whether `write_back` has anything to do. It takes no lock.
    pub fn has_shadow_copies(&self) -> bool {
        self.locks.has_shadow_copies()
    }

    /// Closes the shadow copies of host functions, and uploads what those wrote.
    pub fn write_back(&self) -> Result<(), Error> {
        let State { coherence, heap, .. } = &mut *self.write();
        coherence.write_back(self.backend(), heap)
    }

    /// Fetches a piece that a sequential scan is about to need, unless the submission lock or the
    /// GPU is in use. Returns whether to call again.
    pub fn read_ahead(&self) -> Result<bool, PagesError> {
        if self.locks.read().read_ahead.next_piece().is_none() {
            return Ok(false);
        }
        let idle = self.locks.try_exclusive().filter(|_| !self.device.is_busy());
        match idle.map(|exclusive| prefetch::read_ahead(&mut self.begin(&exclusive))) {
            Some(Ok(())) => return Ok(true),
            Some(Err(Error::Pages(error))) => return Err(error),
            // A fault meets the device's error again, if the host does come that far.
            Some(Err(_)) | None => self.write().read_ahead.clear(),
        }
        Ok(false)
    }

    /// Whether `before_wait` may have anything to do. It takes no lock.
    pub fn expects_readback(&self) -> bool {
        self.locks.expects_readback()
    }

    /// The program is about to wait. `covers_all` says, with the submission lock held exclusively,
    /// whether the wait is for all admitted work and for what [`Device::queue_readback`] would
    /// enqueue behind it.
    pub fn before_wait(&self, covers_all: impl FnOnce() -> bool) -> Option<ReadbackId> {
        let _exclusive = self.locks.try_exclusive()?;
        if covers_all() {
            return prefetch::start_readback(&mut self.write(), self.backend());
        }
        self.write().readback.miss_wait();
        None
    }

    /// The wait has succeeded: opens the pages that the host is expected to use now.
    pub fn after_wait(&self, readback: ReadbackId) -> Result<(), Error> {
        let Some(_exclusive) = self.locks.try_exclusive() else { return Ok(()) };
        prefetch::finish_readback(&mut self.write(), self.backend(), readback)
    }

    /// If the host has the newest copy of all of `span`, calls `read` for each piece in turn, with
    /// its offset, its address in the alias and its length, until one returns false.
    pub fn read_on_host(
        &self,
        span: Span,
        mut read: impl FnMut(u64, AliasAddr, u64) -> bool,
    ) -> bool {
        let _shared = self.locks.shared();
        let Some(pieces) = hold::host_pieces(&self.locks.read(), span) else { return false };
        pieces
            .into_iter()
            .all(|piece| read(piece.start - span.start, self.alias(piece), piece.len()));
        true
    }

    /// Keeps `len` bytes open on the host, or with `None` the whole allocation, until `release`.
    /// Returns `None` if there is nothing to hold.
    pub fn hold(
        &self,
        start: HostAddr,
        len: Option<u64>,
        access: Access,
    ) -> Result<Option<HoldId>, Error> {
        hold::hold(&mut self.begin(&self.exclusive()), start, len, access)
    }

    pub fn release(&self, hold: HoldId) {
        self.write().holds.release(hold);
    }

    /// Releases the hold once `is_finished` says so.
    pub fn release_when(&self, hold: HoldId, is_finished: Finished) {
        self.write().holds.release_when(hold, is_finished);
    }

    /// The program itself has asked for this hold.
    pub fn make_explicit(&self, hold: HoldId) {
        self.write().holds.make_explicit(hold);
    }

    pub fn is_held_explicitly(&self, addr: HostAddr) -> bool {
        self.locks.read().holds.is_explicit_at(addr)
    }

    /// The GPU is about to be given memory that holds these pointers, untranslated.
    pub fn note_stored_pointers(&self, pointers: Vec<HostAddr>) -> Result<(), Error> {
        let (state, traversal) = (self.locks.read(), Traversal::default().with_stored(&pointers));
        if search::finds_nothing(&state, self.backend(), traversal) {
            return Ok(());
        }
        drop(state);
        self.within_search_budget(&self.exclusive(), |tx| {
            tx.scan.note_stored(pointers);
            search::demote_reachable(tx, Traversal::default())
        })
    }

    /// Demotes every allocation that `span` touches.
    pub fn demote(&self, span: Span, reason: Reason) -> Result<(), Error> {
        demote::within(&mut self.begin(&self.exclusive()), span, reason)
    }

    /// Frees one segment's device memory, if freeing all of the mirrors' would yield `needed` bytes.
    /// Returns whether it did.
    pub fn evict(&self, needed: u64) -> Result<bool, Error> {
        demote::evict(&mut self.begin(&self.exclusive()), needed)
    }

    /// `mprotect`: limits what the host may do in `span`. It moves no data and waits for no work.
    pub fn permit(&self, span: Span, allowed: Option<Access>) -> Result<(), Error> {
        mappings::permit(&self.write(), self.backend(), span, allowed)
    }

    /// How far from the start of `span`, which may be any bytes, the program allows itself `access`.
    pub fn permitted_len(&self, span: Span, access: Access) -> u64 {
        self.pages.permitted_len(span, access)
    }

    /// `MADV_DONTNEED`: makes `span` read as zeros on both sides, and frees what host memory it can.
    pub fn clear(&self, span: Span) -> Result<(), Error> {
        mappings::clear(&mut self.begin(&self.exclusive()), span)
    }

    /// `MAP_FIXED`: lets `replace` put other, writable, pages in the program's view of `span`, and
    /// demotes the allocations there to those. `replace` returns whether it did.
    pub fn remap(&self, span: Span, replace: impl FnOnce() -> bool) -> Result<(), Error> {
        mappings::remap(&mut self.begin(&self.exclusive()), span, replace)
    }

    /// The parts of `span` that `remap` has changed.
    pub fn remapped(&self, span: Span) -> Vec<Span> {
        self.locks.read().overrides.remapped(span)
    }

    /// The same pages in a mapping that is never closed.
    pub fn alias(&self, span: Span) -> AliasAddr {
        self.pages.alias(span.start)
    }

    /// `MADV_WIPEONFORK`: sets whether a snapshot has zeros in place of `span`.
    pub fn wipe_on_fork(&self, span: Span, wipes: bool) {
        self.write().overrides.set_wiped_on_fork(span, wipes);
    }

    /// Brings what `snapshot` would copy to the host, unless the GPU is in use.
    pub fn fetch_for_snapshot(&self, limit: u64) {
        let exclusive = fork::with_timeout(|| self.locks.try_exclusive());
        if let Some(exclusive) = exclusive.filter(|_| !self.device.is_busy()) {
            // After an error the pages are not open, and the child goes without them.
            let _ = fork::fetch_for_snapshot(&mut self.begin(&exclusive), limit);
        }
    }

    /// Copies the allocations that the host has into zeroed memory from `allocate`, for a forked
    /// child: the smallest, up to `limit` bytes. It makes no call of the GPU's library, which may
    /// have locked itself for the fork.
    pub fn snapshot<B: AsMut<[u64]>>(
        &self,
        limit: u64,
        allocate: impl Fn(u64) -> Option<B>,
    ) -> Vec<(HostAddr, B)> {
        let state = fork::with_timeout(|| self.locks.try_read());
        state.map_or_else(Vec::new, |state| fork::snapshot(&state, self.backend(), limit, allocate))
    }

    fn backend(&self) -> Backend<'_> {
        let Mirror { unmirrored, environment, status, addressing, .. } = *self;
        Backend {
            device: &self.device,
            pages: &self.pages,
            unmirrored,
            environment,
            status,
            addressing,
        }
    }

    fn exclusive(&self) -> Exclusive<'_> {
        self.locks.exclusive(self.backend())
    }

    fn write(&self) -> StateGuard<'_> {
        self.locks.write(self.backend())
    }

    fn begin<'a>(&'a self, exclusive: &'a Exclusive<'_>) -> Transaction<'a> {
        self.locks.begin(self.backend(), exclusive)
    }
}
