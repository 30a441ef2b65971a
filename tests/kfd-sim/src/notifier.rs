//! The MMU notifier: a queue of changes to the process's mappings, which `svm` applies later.
//!
//! Adding one takes no lock and allocates nothing, since `malloc` or a signal handler may do it.

use std::ops::Range;
use std::process;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::thread::yield_now;

const CAPACITY: usize = 1 << 16;
const PAGE: u64 = 4096;

#[derive(Clone, Copy)]
pub enum Change {
    Unmapped = 1,
    /// The pages or their protection have changed, and the addresses are still mapped.
    Invalidated,
    /// Registered with a userfaultfd.
    Watched,
    Unwatched,
}

/// Each is a change or 0, a start and an end.
static SLOTS: [[AtomicU64; 3]; CAPACITY] = [const { [const { AtomicU64::new(0) }; 3] }; CAPACITY];
static ADDED: AtomicUsize = AtomicUsize::new(0);
static TAKEN: AtomicUsize = AtomicUsize::new(0);
/// The process whose scheduler empties the queue. A forked child has none.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub fn enable() {
    OWNER.store(process::id(), SeqCst);
}

pub fn notify(change: Change, start: u64, len: u64) {
    let end = start.saturating_add(len).checked_next_multiple_of(PAGE);
    let Some(end) = end.filter(|_| len > 0 && OWNER.load(SeqCst) == process::id()) else { return };
    let index = ADDED.fetch_add(1, SeqCst);
    while index - TAKEN.load(SeqCst) >= CAPACITY {
        yield_now();
    }
    let slot = &SLOTS[index % CAPACITY];
    slot[1].store(start, SeqCst);
    slot[2].store(end, SeqCst);
    slot[0].store(change as u64, SeqCst);
}

/// The oldest change. Only one thread at a time may call this.
pub fn take() -> Option<(Change, Range<u64>)> {
    const CHANGES: [Change; 4] =
        [Change::Unmapped, Change::Invalidated, Change::Watched, Change::Unwatched];
    let index = TAKEN.load(SeqCst);
    let [change, start, end] = (index < ADDED.load(SeqCst)).then_some(&SLOTS[index % CAPACITY])?;
    while change.load(SeqCst) == 0 {
        yield_now();
    }
    let range = start.load(SeqCst)..end.load(SeqCst);
    let change = CHANGES[change.swap(0, SeqCst) as usize - 1];
    TAKEN.store(index + 1, SeqCst);
    Some((change, range))
}
