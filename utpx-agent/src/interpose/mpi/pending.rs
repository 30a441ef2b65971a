//! The holds of pending MPI operations, keyed by the request, window or file that will end them.
//!
//! Holds are taken and dropped outside the lock, since either can wait for the GPU.

use std::collections::BTreeMap;
use std::mem;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use super::buffer::{Holds, Range};
use crate::boundary;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    Request(u64),
    /// A window, and the address of what is attached to it or 0.
    Window(u64, u64),
    /// A window, and the target's rank.
    Epoch(u64, i32),
    File(u64),
    SendBuffer,
    Abandoned,
}

/// A logical time. Once MPI has freed a handle, another thread can be given the same one, so a call
/// removes only the entries that were added before it began.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(u64);

impl Timestamp {
    const FIRST: Timestamp = Timestamp(0);
    const LAST: Timestamp = Timestamp(u64::MAX);

    pub fn now() -> Timestamp {
        static CLOCK: AtomicU64 = AtomicU64::new(0);
        Timestamp(CLOCK.fetch_add(1, Ordering::Relaxed))
    }
}

struct Entry {
    /// `None` while a persistent request is inactive.
    holds: Option<Holds>,
    /// What each start of a persistent request holds.
    ranges: Vec<Range>,
}

type Key = (Owner, Timestamp);

static ENTRIES: Mutex<BTreeMap<Key, Entry>> = Mutex::new(BTreeMap::new());
static IS_EMPTY: AtomicBool = AtomicBool::new(true);

pub fn is_empty() -> bool {
    IS_EMPTY.load(Ordering::Relaxed)
}

pub fn has(owner: Owner) -> bool {
    with_entries(|all| all.range(keys(owner)).next().is_some())
}

pub fn add(owner: Owner, holds: Holds) {
    insert(owner, Entry { holds: Some(holds), ranges: Vec::new() });
}

pub fn add_persistent(owner: Owner, ranges: Vec<Range>) {
    insert(owner, Entry { holds: None, ranges });
}

/// Takes a persistent request's holds.
pub fn start(owner: Owner) {
    let inactive: Vec<_> = with_entries(|all| {
        let inactive = all.range(keys(owner)).filter(|(_, entry)| entry.holds.is_none());
        inactive.map(|(key, entry)| (*key, entry.ranges.clone())).collect()
    });
    for (key, ranges) in inactive {
        let mut holds = Some(Holds::take(&ranges));
        with_entries(|all| all.get_mut(&key).map(|entry| mem::swap(&mut entry.holds, &mut holds)));
    }
}

/// Drops a persistent request's holds until its next start.
pub fn deactivate(owner: Owner) {
    drop(with_entries(|all| {
        all.range_mut(keys(owner)).filter_map(|(_, entry)| entry.holds.take()).collect::<Vec<_>>()
    }));
}

pub fn rename(old: Owner, new: Owner, before: Timestamp) {
    remove(old..=old, before).into_iter().for_each(|entry| insert(new, entry));
}

pub fn end(owners: RangeInclusive<Owner>, before: Timestamp) {
    drop(remove(owners, before));
}

/// The completion of a freed active request is never reported, so its holds stay permanently.
pub fn abandon(owner: Owner, before: Timestamp) {
    rename(owner, Owner::Abandoned, before);
}

fn insert(owner: Owner, entry: Entry) {
    with_entries(|all| all.insert((owner, Timestamp::now()), entry));
}

fn remove(owners: RangeInclusive<Owner>, before: Timestamp) -> Vec<Entry> {
    let keys = (*owners.start(), Timestamp::FIRST)..=(*owners.end(), Timestamp::LAST);
    with_entries(|all| {
        all.extract_if(keys, |(_, added), _| *added < before).map(|(_, entry)| entry).collect()
    })
}

fn keys(owner: Owner) -> RangeInclusive<Key> {
    (owner, Timestamp::FIRST)..=(owner, Timestamp::LAST)
}

fn with_entries<T>(body: impl FnOnce(&mut BTreeMap<Key, Entry>) -> T) -> T {
    boundary::enter(|| {
        let mut all = ENTRIES.lock().unwrap_or_else(PoisonError::into_inner);
        let result = body(&mut all);
        IS_EMPTY.store(all.is_empty(), Ordering::Relaxed);
        result
    })
}
