//! Ruling out, at the speed of memory, the blocks that hold no address of interest.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use utpx_mirror::AddressFilter;
use utpx_mirror::addr::Span;

use super::arena::Arena;
use crate::{arch, boundary, sys};

/// What a thread takes at a time, and the least that pays for starting one.
const SHARE: u64 = 1 << 20;
const MAX_THREADS: usize = 8;

const UNPOISONED: &str = "a panic ends the process";

/// A channel will not do: a thread's first wait on one takes the loader's lock.
#[derive(Default)]
struct Team {
    next: AtomicUsize,
    /// By share.
    found: Mutex<BTreeMap<usize, Vec<Span>>>,
    progressed: Condvar,
}

/// The pieces of `span`, each `unit` long, that may hold such an address, in order.
pub fn scan(arena: &Arc<Arena>, span: Span, unit: u64, filter: AddressFilter) -> Vec<Span> {
    let shares = span.len().div_ceil(SHARE) as usize;
    if shares < 2 || arena.placement().budget.is_some() {
        return scan_share(arena, span, unit, filter);
    }
    let (arena, team) = (arena.clone(), Arc::new(Team::default()));
    // A thread that starts late finds nothing left, and is not waited for.
    let work = move |team: &Team| {
        while let index = team.next.fetch_add(1, Ordering::Relaxed)
            && index < shares
        {
            let share = Span::at(span.start + index as u64 * SHARE, SHARE).clip(span);
            let found = scan_share(&arena, share, unit, filter);
            team.found.lock().expect(UNPOISONED).insert(index, found);
            team.progressed.notify_one();
        }
    };
    for _ in 1..shares.min(sys::cpu_count()).min(MAX_THREADS) {
        let (work, team) = (work.clone(), team.clone());
        let _ = sys::spawn(c"utpx-search", move || boundary::enter_own_thread(|| work(&team)));
    }
    work(&team);
    let found = team.found.lock().expect(UNPOISONED);
    let found = team.progressed.wait_while(found, |found| found.len() < shares).expect(UNPOISONED);
    found.values().flatten().copied().collect()
}

fn scan_share(arena: &Arena, span: Span, unit: u64, filter: AddressFilter) -> Vec<Span> {
    let may_hold = |piece: &Span| {
        arch::vectorized(
            #[inline(always)]
            || may_hold(arena, *piece, filter),
        )
    };
    span.pieces(unit).filter(may_hold).collect()
}

/// Tests both halves of each word, since that vectorises best.
#[inline(always)]
fn may_hold(arena: &Arena, span: Span, filter: AddressFilter) -> bool {
    let (halves, is_near) = (arena.alias_of(span).0 as *const u32, filter.upper_half_test());
    let mut any = false;
    for index in 0..span.len() as usize / size_of::<u32>() {
        // SAFETY: as in `Arena::read`.
        any |= is_near(unsafe { halves.add(index).read() });
    }
    any
}
