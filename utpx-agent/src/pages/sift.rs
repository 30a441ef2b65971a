//! Ruling out, at the speed of memory, the blocks that hold no address of interest.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use super::arena::Arena;
use crate::addr::Span;
use crate::mirror::Interest;
use crate::{hook, sys};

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
pub fn sift(arena: &Arc<Arena>, span: Span, unit: u64, interest: Interest) -> Vec<Span> {
    let shares = span.len().div_ceil(SHARE) as usize;
    if shares < 2 || arena.placement().budget.is_some() {
        return sift_share(arena, span, unit, interest);
    }
    let (arena, team) = (arena.clone(), Arc::new(Team::default()));
    // A thread that starts late finds nothing left, and is not waited for.
    let work = move |team: &Team| {
        while let index = team.next.fetch_add(1, Ordering::Relaxed)
            && index < shares
        {
            let share = Span::at(span.start + index as u64 * SHARE, SHARE).clip(span);
            let found = sift_share(&arena, share, unit, interest);
            team.found.lock().expect(UNPOISONED).insert(index, found);
            team.progressed.notify_one();
        }
    };
    for _ in 1..shares.min(sys::cpu_count()).min(MAX_THREADS) {
        let (work, team) = (work.clone(), team.clone());
        let _ = sys::spawn(c"utpx-search", move || hook::on_own_thread(|| work(&team)));
    }
    work(&team);
    let found = team.found.lock().expect(UNPOISONED);
    let found = team.progressed.wait_while(found, |found| found.len() < shares).expect(UNPOISONED);
    found.values().flatten().copied().collect()
}

fn sift_share(arena: &Arena, span: Span, unit: u64, interest: Interest) -> Vec<Span> {
    let may_hold = |piece: &Span| {
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the feature.
            unsafe { may_hold_avx2(arena, *piece, interest) }
        } else {
            may_hold(arena, *piece, interest)
        }
    };
    span.pieces(unit).filter(may_hold).collect()
}

#[target_feature(enable = "avx2")]
fn may_hold_avx2(arena: &Arena, span: Span, interest: Interest) -> bool {
    may_hold(arena, span, interest)
}

/// Tests both halves of each word, since that vectorises best.
#[inline(always)]
fn may_hold(arena: &Arena, span: Span, interest: Interest) -> bool {
    let (halves, is_near) = (arena.alias_of(span).0 as *const u32, interest.upper_half_test());
    let mut any = false;
    for index in 0..span.len() as usize / size_of::<u32>() {
        // SAFETY: as in `Arena::read`.
        any |= is_near(unsafe { halves.add(index).read() });
    }
    any
}
