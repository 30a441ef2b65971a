//! Chooses the GPU address of an allocation or a registration, which HIP has no call for.
//!
//! The HSA runtime borrows each GPU address from an anonymous `mmap(NULL, PROT_NONE)`, trims that
//! to its alignment, and then maps the buffer over it. The GPU has page tables of its own, so none
//! of this needs to happen on the CPU's side. The agent answers that `mmap` with the address that it
//! wants, and drops the runtime's later calls for it.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_int};
use std::mem;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use utpx_mirror::GRANULE;
use utpx_mirror::addr::{HostAddr, PAGE, Span};

use crate::loader::{self, Object};

/// The runtime aligns a buffer by its size, up to 2 MiB or, on some GPUs, up to this.
pub const MAX_ALIGNMENT: u64 = 1 << 30;
/// More than the guard pages that it puts around a buffer.
const GUARD_ALLOWANCE: u64 = 256 * PAGE;

/// Where the code that talks to the kernel driver is: in the HSA runtime, or before ROCm 6.3 perhaps
/// in a library of its own.
const RUNTIME_EXPORTS: [&[u8]; 2] = [b"hsa_init", b"hsaKmtOpenKFD"];

type Map = unsafe extern "C" fn(u64, u64, c_int, c_int, c_int, i64) -> u64;
type Unmap = unsafe extern "C" fn(u64, u64) -> c_int;

/// The functions that the runtime called before.
static NEXT_MAP: AtomicU64 = AtomicU64::new(0);
static NEXT_UNMAP: AtomicU64 = AtomicU64::new(0);

/// There is one for each start-up check that has been tried.
static ARENAS: [OnceLock<Span>; 8] = [const { OnceLock::new() }; 8];

#[derive(Clone, Copy)]
pub struct Request {
    wanted: Span,
    /// What the runtime was told that it had mapped, once it has asked.
    granted: Option<Span>,
    /// Whether it has unmapped the wanted range, as it does when it frees a buffer.
    is_released: bool,
}

thread_local!(static REQUEST: Cell<Option<Request>> = const { Cell::new(None) });

/// Redirects the runtime's calls, which change nothing until an arena is added. Returns whether it
/// could. This takes the loader's lock.
pub fn install() -> bool {
    loader::with_objects(|all| {
        let is_runtime = |object: &&Object<'_>| {
            let exports = |name| object.symbols().and_then(|it| it.function(name, None)).is_some();
            RUNTIME_EXPORTS.into_iter().any(exports)
        };
        let redirected = |object: &Object<'_>| {
            redirect(object, [c"munmap"; 2], &NEXT_UNMAP, unmap as Unmap as usize)
                && redirect(object, [c"mmap", c"mmap64"], &NEXT_MAP, map as Map as usize)
        };
        all.iter().filter(is_runtime).map(redirected).fold(false, |any, done| any | done)
    })
}

/// The runtime has called both functions as it started, so an entry that is not bound yet belongs
/// to a library that does not allocate.
fn redirect(object: &Object<'_>, names: [&CStr; 2], next: &AtomicU64, own: usize) -> bool {
    let mut entries = object.got_entries().filter(|entry| names.contains(&entry.name));
    entries.find(|entry| !object.contains(entry.get())).is_some_and(|entry| {
        entry.get() == own as u64 || {
            let _ = next.compare_exchange(0, entry.get(), Ordering::SeqCst, Ordering::SeqCst);
            // SAFETY: `own` has this function's signature, and the caller holds the loader's lock.
            unsafe { entry.set(own as u64) }
        }
    })
}

/// Keeps the runtime from changing the mappings in `arena`, permanently. Returns whether it can.
pub fn protect(arena: Span) -> bool {
    ARENAS.iter().any(|slot| *slot.get_or_init(|| arena) == arena)
}

/// Runs `call`, in which the runtime may give one buffer the addresses of `wanted`. Those must be in
/// a protected arena.
pub fn steer<T>(wanted: Span, call: impl FnOnce() -> T) -> (T, Request) {
    assert!(is_protected(wanted), "{wanted:?} is in no arena");
    Request::new(wanted).during(call)
}

/// Runs `free`, and returns whether the runtime gave up the addresses of `buffer` in it.
pub fn release<T>(buffer: Span, free: impl FnOnce() -> T) -> (T, bool) {
    let (result, request) = Request { granted: Some(buffer), ..Request::new(buffer) }.during(free);
    (result, request.is_released)
}

impl Request {
    fn new(wanted: Span) -> Request {
        Request { wanted, granted: None, is_released: false }
    }

    fn during<T>(self, call: impl FnOnce() -> T) -> (T, Request) {
        let outer = REQUEST.replace(Some(self));
        (call(), REQUEST.replace(outer).expect("it was set above"))
    }

    /// Whether the runtime asked for room to align the buffer to more than a granule.
    pub fn aligns_by_size(self) -> bool {
        self.granted.is_some_and(|it| it.len() - self.wanted.len() > GRANULE + GUARD_ALLOWANCE)
    }

    /// The answer to a reservation of `len` bytes, if that can be the one for the wanted buffer.
    fn grant(&mut self, len: u64) -> Option<HostAddr> {
        let most = self.wanted.len().min(MAX_ALIGNMENT) + GUARD_ALLOWANCE;
        let padding = len.checked_sub(self.wanted.len());
        let padding = padding.filter(|padding| *padding <= most && self.granted.is_none())?;
        // The runtime skips its guard pages, and rounds up to its alignment. Half of the padding is
        // more than the first, and less than both together.
        let start = HostAddr(self.wanted.start.0 - padding / 2 / PAGE * PAGE);
        self.granted = Some(Span::at(start, len));
        Some(start)
    }
}

/// Whether the range is one that the runtime believes to be its own, and is not.
fn is_borrowed(span: Span) -> bool {
    let granted = REQUEST.get().and_then(|request| request.granted);
    is_protected(span) || granted.is_some_and(|granted| granted.covers(span))
}

pub fn is_protected(span: Span) -> bool {
    ARENAS.iter().map_while(OnceLock::get).any(|arena| arena.covers(span))
}

unsafe extern "C" fn map(
    at: u64,
    len: u64,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: i64,
) -> u64 {
    if at == 0
        && access == libc::PROT_NONE
        && flags & libc::MAP_ANONYMOUS != 0
        && let Some(mut request) = REQUEST.get()
        && let Some(start) = request.grant(len)
    {
        REQUEST.set(Some(request));
        return start.0;
    }
    if flags & libc::MAP_FIXED != 0 && is_borrowed(Span::at(HostAddr(at), len)) {
        return at;
    }
    // SAFETY: this is the runtime's own call, to the function that it was bound to.
    unsafe {
        mem::transmute::<u64, Map>(NEXT_MAP.load(Ordering::SeqCst))(
            at, len, access, flags, fd, offset,
        )
    }
}

unsafe extern "C" fn unmap(at: u64, len: u64) -> c_int {
    let span = Span::at(HostAddr(at), len);
    if !is_borrowed(span) {
        // SAFETY: as in `map`.
        return unsafe { mem::transmute::<u64, Unmap>(NEXT_UNMAP.load(Ordering::SeqCst))(at, len) };
    }
    if let Some(request) = REQUEST.get().filter(|request| request.wanted.start == span.start) {
        REQUEST.set(Some(Request { is_released: true, ..request }));
    }
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: HostAddr = HostAddr(5 << 40);

    /// What the runtime asks for, and where it then puts a buffer.
    fn placed(len: u64, alignment: u64, guard: u64) -> (Option<u64>, Request) {
        let mut request = Request::new(Span::at(START, len));
        let start = request.grant(len + 2 * guard + alignment - PAGE);
        (start.map(|start| (start.0 + guard).next_multiple_of(alignment)), request)
    }

    #[test]
    fn the_runtime_s_rounding_gives_the_wanted_address_for_any_alignment_and_guard() {
        for guard in [0, PAGE, 2 * PAGE, 16 * PAGE] {
            for alignment in [PAGE, 2 * PAGE, GRANULE, 2 * GRANULE, MAX_ALIGNMENT] {
                let (start, request) = placed(3 * alignment, alignment, guard);
                assert_eq!(start, Some(START.0));
                assert_eq!(request.aligns_by_size(), alignment > GRANULE);
            }
        }
    }

    #[test]
    fn only_one_reservation_of_about_the_right_size_is_answered() {
        let mut request = Request::new(Span::at(START, 4 * GRANULE));
        assert_eq!([GRANULE, 64 * GRANULE].map(|len| request.grant(len)), [None, None]);
        assert!(request.grant(5 * GRANULE).is_some());
        assert_eq!(request.grant(5 * GRANULE), None);
    }
}
