//! Gives a forked child a copy of as much managed memory as the mirror can provide, and an error
//! message if it touches the rest.
//!
//! Fork handlers that are registered later run earlier before a fork, and later after it. The
//! download must precede the GPU library's handler, which takes its locks, and the copy must follow
//! the program's own handlers.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::{self, ManuallyDrop};

use memmap2::MmapMut;
use utpx_mirror::addr::{HostAddr, Span};

use crate::runtime::{access, heap, snapshot_limit};
use crate::{boundary, pages, state};

struct Inherited {
    arenas: Vec<Span>,
    copies: Vec<(HostAddr, ChildCopy)>,
    heap: heap::ForkGuard,
}

thread_local! {
    /// Set while this thread forks. Registering a destructor would take the loader's lock.
    static INHERITED: ManuallyDrop<Cell<Option<Inherited>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
}

#[ctor::ctor(unsafe)]
fn register_copy() {
    // An allocator registers its fork handlers at first use, and must take its locks after ours
    // run.
    drop(std::hint::black_box(Box::new(0)));
    // SAFETY: the handlers are plain functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(Some(copy), Some(in_parent), Some(in_child)) };
}

extern "C" fn copy() {
    if access::has_mirrors() {
        boundary::enter(|| {
            let limit = snapshot_limit();
            let mirrors = || access::engines().map(|engine| engine.mirror());
            let arenas = mirrors().map(|mirror| mirror.arena()).collect();
            let copies =
                mirrors().flat_map(|mirror| mirror.snapshot(limit, ChildCopy::new)).collect();
            let heap = heap::lock_for_fork();
            INHERITED.with(|slot| slot.set(Some(Inherited { arenas, copies, heap })));
        });
    }
}

extern "C" fn in_parent() {
    if access::has_mirrors() {
        boundary::enter(|| drop(INHERITED.with(|slot| slot.take())));
    }
}

extern "C" fn in_child() {
    let Some(Inherited { arenas, copies, heap }) = INHERITED.with(|slot| slot.take()) else {
        return;
    };
    drop(heap);
    state::disable();
    boundary::enter(|| {
        copies.into_iter().for_each(|(start, copy)| copy.move_to(start));
        pages::segv::explain_faults_in(arenas);
    });
}

/// Anonymous pages for the child's copy of a range. Unlike `malloc`, this may fail gracefully.
struct ChildCopy(MmapMut);

impl ChildCopy {
    fn new(len: u64) -> Option<ChildCopy> {
        MmapMut::map_anon(len as usize).ok().map(ChildCopy)
    }

    /// Only for a child, which has nothing mapped where the arena was.
    fn move_to(mut self, start: HostAddr) {
        let (len, flags) = (self.0.len(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: the pages are this value's own, and replace nothing.
        unsafe { libc::mremap(self.0.as_mut_ptr().cast(), len, len, flags, start.0) };
        mem::forget(self);
    }
}

impl AsMut<[u64]> for ChildCopy {
    fn as_mut(&mut self) -> &mut [u64] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
