//! What the mirror needs from a GPU and from the host's page tables. Everything it does to the
//! outside world passes through these traits.

use std::io;

use super::AddressFilter;
use crate::addr::{AliasAddr, DeviceAddr, HostAddr, Span};

/// Device pages come in multiples of this, at addresses that are multiples of it.
pub const GRANULE: u64 = 2 << 20;
/// An arena that grows with use does so in multiples of this. NVIDIA's driver reserves addresses in
/// such units, and gives what is left of one to the program.
pub const EXTENT: u64 = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    OutOfMemory,
    /// The program's own GPU work failed. Device memory is gone, and every later call says so.
    Crashed,
    /// The driver has shut down, as it does while the process exits.
    ShutDown,
    Other,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{call} returned error {code} ({meaning})")]
pub struct DeviceError {
    pub failure: Failure,
    pub call: &'static str,
    /// The vendor's code.
    pub code: u32,
    pub meaning: &'static str,
}

#[derive(Debug, thiserror::Error)]
#[error("{call} failed: {cause}")]
pub struct PagesError {
    pub call: &'static str,
    pub cause: io::Error,
}

pub trait Device: Clone {
    /// Whether `allocate` gives addresses with the low 32 bits of its span's. If not, it heeds only
    /// the span's length.
    fn keeps_low_bits(&self) -> bool;

    /// Whether atomics on host memory are atomic for the host too.
    fn has_host_atomics(&self) -> bool;

    /// Sets device addresses aside for a new part of an arena that grows.
    fn reserve(&self, span: Span) -> Result<(), DeviceError>;
    /// Makes zeroed device pages to stand for `span`.
    fn allocate(&self, span: Span) -> Result<DeviceAddr, DeviceError>;
    fn release(&self, at: DeviceAddr, len: u64) -> Result<(), DeviceError>;
    /// Releases pages whose address a kernel may have kept, and keeps that address from being
    /// used again, so that such a kernel faults.
    fn retire(&self, at: DeviceAddr, len: u64) -> Result<(), DeviceError>;

    /// These three only queue their work, in order; `finish` waits for it.
    fn zero(&self, at: DeviceAddr, len: u64) -> Result<(), DeviceError>;
    fn upload(&self, to: DeviceAddr, from: AliasAddr, len: u64) -> Result<(), DeviceError>;
    fn download(&self, to: AliasAddr, from: DeviceAddr, len: u64) -> Result<(), DeviceError>;
    fn finish(&self) -> Result<(), DeviceError>;

    /// Queues copies of these ranges behind all admitted work, and end to end into a buffer of the
    /// device's own, if that can be done without a wait. Returns whether it was.
    fn queue_readback(&self, ranges: &[(DeviceAddr, u64)]) -> bool;
    /// Copies out of that buffer, once the program has waited for its work.
    fn copy_readback(&self, to: AliasAddr, offset: u64, len: u64);

    /// Waits for all the work that the mirror has admitted.
    fn wait_for_program(&self) -> Result<(), DeviceError>;

    /// Whether any of it is still running.
    fn is_busy(&self) -> bool;
    /// Whether the program may have graphs or the like, which keep device addresses that differ
    /// from the host's.
    fn may_keep_addresses(&self) -> bool;

    /// Pins pages for DMA. One copy must not cross the edge of a pinned range.
    fn pin(&self, at: AliasAddr, len: u64) -> Result<(), DeviceError>;
    fn unpin(&self, at: AliasAddr) -> Result<(), DeviceError>;

    /// Lets kernels use the host pages of `span`, at the host's addresses.
    fn map_host(&self, span: Span) -> Result<(), DeviceError>;
    fn unmap_host(&self, at: HostAddr) -> Result<(), DeviceError>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// A thread is held at an access that its page's protection does not allow.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub addr: HostAddr,
    pub access: Access,
    pub thread: u32,
}

/// The arena's host pages. Spans are whole pages. Outside a watched span they are ordinary
/// memory; inside one, a page that is missing or closed faults.
pub trait HostPages {
    fn arena(&self) -> Span;
    fn alias(&self, addr: HostAddr) -> AliasAddr;
    /// Whether a page can be opened, or made, read-only.
    fn can_write_protect(&self) -> bool;
    /// How many separate runs of open pages there may be.
    fn max_runs(&self) -> usize;

    /// How many separate ranges may be retracted between those that are in use.
    fn max_holes(&self) -> usize;
    /// How much of the arena may be mapped, if it grows with use. It then starts with one extent.
    fn address_budget(&self) -> Option<u64>;

    /// Maps more of an arena that grows.
    fn extend(&self, span: Span) -> Result<(), PagesError>;
    /// Makes `span` usable. Until it is touched it takes no memory, and it reads as zeros.
    fn commit(&self, span: Span) -> Result<(), PagesError>;
    /// Undoes `commit` and `watch` and discards the pages, so that a use after free crashes as it
    /// would without the agent.
    fn decommit(&self, span: Span) -> Result<(), PagesError>;
    /// The host may be about to fill `span`, which is not watched. Until `stop_prefault`, pages may appear
    /// there a little before they are touched.
    fn start_prefault(&self, span: Span);
    /// From now on no page appears in `span` by itself, and those that did are open.
    fn stop_prefault(&self, span: Span) -> Result<(), PagesError>;
    /// Gives the memory back; the pages are missing again.
    fn discard(&self, span: Span) -> Result<(), PagesError>;
    /// Creates the pages that are missing, without opening them.
    fn populate(&self, span: Span) -> Result<(), PagesError>;
    /// Writes zeros through the alias.
    fn zero(&self, span: Span);
    /// The runs of pages that are not missing.
    fn present(&self, span: Span) -> Result<Vec<Span>, PagesError>;

    /// Reads through the alias, so it never faults.
    fn read(&self, start: HostAddr, words: &mut [u64]);
    /// Splits `span` into pieces of `unit` bytes, and leaves out some that hold no word that passes `filter`.
    fn scan(&self, span: Span, unit: u64, filter: AddressFilter) -> Vec<Span>;

    /// Pages that are present stay open, unless they lie in more than `spare_runs` runs.
    fn watch(&self, span: Span, spare_runs: usize) -> Result<(), PagesError>;
    /// Also lets go of the threads that are held there.
    fn unwatch(&self, span: Span) -> Result<(), PagesError>;

    /// Makes every access fault, and keeps the contents.
    fn close(&self, span: Span) -> Result<(), PagesError>;
    /// Opens closed pages in one step, and lets go of the threads held there. None may be missing.
    fn open(&self, span: Span, access: Access) -> Result<(), PagesError>;
    /// The same for writing, in whole granules, which may be open already. A change to a part of one
    /// may then close all of it, as may a change to one that was open before it was watched.
    fn open_huge(&self, span: Span) -> Result<(), PagesError>;
    /// Changes what open pages allow; for `Write`, lets go of the threads held there.
    fn protect(&self, span: Span, access: Access) -> Result<(), PagesError>;
    /// Lets the threads held in `span` try again.
    fn wake(&self, span: Span) -> Result<(), PagesError>;

    /// From now on the program allows itself only `allowed` in `span`, which is `open` for that much.
    fn permit(
        &self,
        span: Span,
        allowed: Option<Access>,
        open: Option<Access>,
    ) -> Result<(), PagesError>;
    /// How far from the start of `span` it allows itself `access`.
    fn permitted_len(&self, span: Span, access: Access) -> u64;
    /// Runs `body` with an unwatched span writable, whatever the program allows.
    fn while_writable<T>(&self, span: Span, body: impl FnOnce() -> T) -> Result<T, PagesError>;

    /// Whether I/O of which the mirror was not told may be using open pages.
    fn has_untracked_io(&self) -> bool;
    /// Whether a thread that is still held faulted on an atomic update, if that can be told.
    fn is_atomic(&self, fault: Fault) -> Option<bool>;
}

/// The managed allocations that have no mirror, mostly for being too small. They stay on the host,
/// outside the arena, and may hold pointers into it.
pub trait UnmirroredMemory: Sync {
    /// A span that holds them all.
    fn bounds(&self) -> Span;
    /// The start and the contents of the one that `addr` points into.
    fn read(&self, addr: HostAddr) -> Option<(HostAddr, Vec<u64>)>;
}
