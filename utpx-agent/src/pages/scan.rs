//! A fast, parallel filter for the blocks of memory that may contain pointers into mirrors.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use utpx_mirror::AddressFilter;
use utpx_mirror::addr::Span;

use super::arena::Arena;
use crate::{arch, boundary, sys};

/// The bytes that a thread takes at a time, which is also the least that justifies a thread.
const CHUNK_LEN: u64 = 1 << 20;
const MAX_THREADS: usize = 8;

const UNPOISONED: &str = "a panic ends the process";

/// Not a channel, since a thread's first wait on one takes the loader's lock.
#[derive(Default)]
struct ParallelScan {
    next: AtomicUsize,
    /// By the chunk's index.
    found: Mutex<BTreeMap<usize, Vec<Span>>>,
    progressed: Condvar,
}

/// The pieces of `span`, each `unit` long, in which a word may pass `filter`, in order.
pub fn scan(arena: &Arc<Arena>, span: Span, unit: u64, filter: AddressFilter) -> Vec<Span> {
    let chunks = span.len().div_ceil(CHUNK_LEN) as usize;
    if chunks < 2 || arena.layout().budget.is_some() {
        return scan_chunk(arena, span, unit, filter);
    }
    let (arena, shared) = (arena.clone(), Arc::new(ParallelScan::default()));
    // A thread that starts late finds nothing left, and is not waited for.
    let work = move |shared: &ParallelScan| {
        while let index = shared.next.fetch_add(1, Ordering::Relaxed)
            && index < chunks
        {
            let chunk = Span::at(span.start + index as u64 * CHUNK_LEN, CHUNK_LEN).clip(span);
            let found = scan_chunk(&arena, chunk, unit, filter);
            shared.found.lock().expect(UNPOISONED).insert(index, found);
            shared.progressed.notify_one();
        }
    };
    for _ in 1..chunks.min(sys::cpu_count()).min(MAX_THREADS) {
        let (work, shared) = (work.clone(), shared.clone());
        let _ = sys::spawn(c"utpx-search", move || boundary::enter_own_thread(|| work(&shared)));
    }
    work(&shared);
    let found = shared.found.lock().expect(UNPOISONED);
    let found =
        shared.progressed.wait_while(found, |found| found.len() < chunks).expect(UNPOISONED);
    found.values().flatten().copied().collect()
}

fn scan_chunk(arena: &Arena, span: Span, unit: u64, filter: AddressFilter) -> Vec<Span> {
    let may_contain = |piece: &Span| {
        arch::vectorized(
            #[inline(always)]
            || may_contain(arena, *piece, filter),
        )
    };
    span.pieces(unit).filter(may_contain).collect()
}

/// Tests both halves of each word, since that vectorises best.
#[inline(always)]
fn may_contain(arena: &Arena, span: Span, filter: AddressFilter) -> bool {
    let (halves, is_near) = (arena.alias_of(span).0 as *const u32, filter.upper_half_test());
    let mut any = false;
    for index in 0..span.len() as usize / size_of::<u32>() {
        // SAFETY: as in `Arena::read`.
        any |= is_near(unsafe { halves.add(index).read() });
    }
    any
}
