//! What a forked child has of managed memory: a copy of as much as the mirror can give it, and a
//! message if it touches the rest.
//!
//! Fork handlers that are registered later run earlier before a fork, and later after it. The download
//! must come before the GPU's library locks itself, and the copy after the program's own handlers.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::{ptr, slice};

use utpx_mirror::addr::{HostAddr, Span};

use crate::runtime::access;
use crate::{boundary, pages, state};

#[derive(Default)]
struct Inherited {
    arenas: Vec<Span>,
    copies: Vec<(HostAddr, Private)>,
}

thread_local! {
    /// While this thread forks. To register a destructor would take the loader's lock.
    static INHERITED: ManuallyDrop<Cell<Option<Inherited>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
}

#[ctor::ctor(unsafe)]
fn register_copy() {
    // An allocator registers its handlers at its first use, and must lock itself after ours has run.
    drop(std::hint::black_box(Box::new(0)));
    // SAFETY: the handlers are plain functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(Some(copy), Some(in_parent), Some(in_child)) };
}

extern "C" fn copy() {
    if access::has_mirrors() {
        boundary::enter(|| {
            let mirrors = || access::engines().map(|engine| engine.mirror());
            let arenas = mirrors().map(|mirror| mirror.arena()).collect();
            let copies = mirrors().flat_map(|mirror| mirror.snapshot(Private::new)).collect();
            INHERITED.with(|slot| slot.set(Some(Inherited { arenas, copies })));
        });
    }
}

extern "C" fn in_parent() {
    if access::has_mirrors() {
        boundary::enter(|| drop(INHERITED.with(|slot| slot.take())));
    }
}

extern "C" fn in_child() {
    let Some(Inherited { arenas, copies }) = INHERITED.with(|slot| slot.take()) else { return };
    state::disable();
    boundary::enter(|| {
        copies.into_iter().for_each(|(start, copy)| copy.move_to(start));
        pages::segv::explain_faults_in(arenas);
    });
}

/// Private pages. Unlike with `malloc`, there may be none to be had.
struct Private {
    start: *mut c_void,
    len: usize,
}

impl Private {
    fn new(len: u64) -> Option<Private> {
        let (len, access) = (len as usize, libc::PROT_READ | libc::PROT_WRITE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: with no address given, the call replaces no mapping.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Private { start, len })
    }

    /// In a child, which has nothing where the arena was.
    fn move_to(self, start: HostAddr) {
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: the pages are this value's own, and replace nothing.
        unsafe { libc::mremap(self.start, self.len, self.len, flags, start.0) };
        mem::forget(self);
    }
}

impl AsMut<[u64]> for Private {
    fn as_mut(&mut self) -> &mut [u64] {
        // SAFETY: the mapping is this value's own, and is aligned.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.len / size_of::<u64>()) }
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { libc::munmap(self.start, self.len) };
    }
}
