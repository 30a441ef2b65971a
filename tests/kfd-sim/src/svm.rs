//! Shared virtual memory: ranges of the process's own addresses that the GPU may use. It keeps the
//! rules of the driver's `kfd_svm.c`.
//!
//! - A range lasts until its addresses are unmapped. The runtime cannot unregister one.
//! - Without XNACK, any other change to it is an eviction: every queue stops until the driver has
//!   faulted the pages in again. It retries for ever, so here the process ends.
//!
//! The pages stay on the host, whatever is advised or prefetched.

use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use gpu_sim::{CpuAddress, Machine, lock};
use nix::errno::Errno;
use rangemap::{RangeMap, RangeSet};

use crate::buffer;
use crate::ioctl::{Attribute, Result, device_of};
use crate::notifier::{self, Change};
use crate::process::{die, machine, platform};
use crate::thread::Backoff;

const PREFERRED_LOCATION: u32 = 0;
const PREFETCH_LOCATION: u32 = 1;
const ACCESS: u32 = 2;
const ACCESS_IN_PLACE: u32 = 3;
const NO_ACCESS: u32 = 4;
const SET_FLAGS: u32 = 5;
const CLEAR_FLAGS: u32 = 6;
const GRANULARITY: u32 = 7;

const UNDEFINED: u32 = u32::MAX;
const HOST_ACCESS_AND_COHERENT: u32 = 3;
/// The runtime sets this only on the areas where a queue's state is saved.
const EXECUTABLE: u32 = 0x10;

/// How long the program has to make an evicted range readable again.
const RESTORE_LIMIT: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq, Eq)]
struct Attributes {
    preferred: u32,
    prefetched: u32,
    flags: u32,
    granularity: u32,
    /// By device.
    access: [u32; 8],
    /// HIP's managed allocator made it.
    is_managed: bool,
}

#[derive(Default)]
struct Svm {
    has_xnack: bool,
    ranges: RangeMap<u64, Attributes>,
    /// Host memory that is mapped as a buffer object, which is evicted too.
    user_pointers: Vec<Range<u64>>,
    evicted: RangeSet<u64>,
    watched: RangeSet<u64>,
}

/// The state, with every change to the mappings so far applied.
fn current() -> MutexGuard<'static, Svm> {
    static SVM: LazyLock<Mutex<Svm>> = LazyLock::new(Mutex::default);
    let mut svm = lock(&SVM);
    while let Some((change, range)) = notifier::take() {
        svm.apply(change, range);
    }
    svm
}

pub fn apply_changes() {
    drop(current());
}

impl Svm {
    fn apply(&mut self, change: Change, range: Range<u64>) {
        match change {
            Change::Unmapped => {
                self.evicted.remove(range.clone());
                self.watched.remove(range.clone());
                self.ranges.remove(range.clone());
                machine().space.unshare(range);
            }
            Change::Invalidated => {
                let mapped = self.ranges.overlapping(&range).filter(|(_, it)| it.is_accessible());
                let parts = mapped.map(|(part, _)| intersection(part, &range));
                let parts: Vec<_> = parts.filter(|_| !self.has_xnack).collect();
                let overlaps = |other: &Range<u64>| !intersection(other, &range).is_empty();
                if !parts.is_empty() || self.user_pointers.iter().any(overlaps) {
                    machine().counters.evictions.add(1);
                }
                self.evicted.extend(parts);
            }
            Change::Watched => self.watched.insert(range),
            Change::Unwatched => self.watched.remove(range),
        }
    }

    fn defaults(&self) -> Attributes {
        Attributes {
            preferred: UNDEFINED,
            prefetched: UNDEFINED,
            flags: HOST_ACCESS_AND_COHERENT,
            granularity: 9,
            access: [if self.has_xnack { ACCESS } else { NO_ACCESS }; 8],
            is_managed: false,
        }
    }

    /// All of `range`, in pieces with the same attributes.
    fn pieces(&self, range: &Range<u64>) -> Vec<(Range<u64>, Attributes)> {
        let known = self.ranges.overlapping(range);
        let known =
            known.map(|(piece, attributes)| (intersection(piece, range), attributes.clone()));
        known.chain(self.ranges.gaps(range).map(|gap| (gap, self.defaults()))).collect()
    }

    /// Returns a range that cannot be restored, and why.
    fn restore(&mut self) -> Option<(Range<u64>, &'static str)> {
        while let Some(range) = self.evicted.first().cloned() {
            // The driver's worker cannot wait for a handler in user space.
            if self.watched.overlaps(&range) {
                return Some((range, "it is registered with a userfaultfd"));
            }
            if !platform().skips_unreadable_ranges && !is_readable(&range) {
                return Some((range, "it is not readable"));
            }
            self.evicted.remove(range);
        }
        None
    }
}

impl Attributes {
    fn is_accessible(&self) -> bool {
        self.access.iter().any(|access| *access != NO_ACCESS)
    }

    fn set(&mut self, Attribute { kind, value }: Attribute) -> Result {
        match kind {
            PREFERRED_LOCATION => self.preferred = value,
            PREFETCH_LOCATION => self.prefetched = value,
            ACCESS | ACCESS_IN_PLACE | NO_ACCESS => self.access[device_of(value)?] = kind,
            SET_FLAGS => self.flags |= value,
            CLEAR_FLAGS => self.flags &= !value,
            GRANULARITY => self.granularity = value,
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }
}

/// Returns when the queues may run.
pub fn wait_for_restore() {
    let (started, mut backoff) = (Instant::now(), Backoff::default());
    while let Some((Range { start, end }, why)) = { current().restore() } {
        if started.elapsed() > RESTORE_LIMIT {
            die(format_args!(
                "the queues have stopped permanently: the SVM range {start:#x}-{end:#x} was evicted, \
                 and cannot be restored because {why}"
            ));
        }
        backoff.pause();
    }
}

/// Changes the mode if `wanted` is given, and returns it.
pub fn xnack_mode(wanted: Option<bool>) -> Result<bool> {
    let mut svm = current();
    if wanted == Some(true) {
        platform().chip.can_use_xnack.then_some(()).ok_or(Errno::EPERM)?;
        machine().space.allow_pageable_memory();
    }
    svm.has_xnack = wanted.unwrap_or(svm.has_xnack);
    Ok(svm.has_xnack)
}

pub fn overlaps(range: &Range<u64>) -> bool {
    current().ranges.overlaps(range)
}

pub fn add_user_pointer(range: Range<u64>) {
    current().user_pointers.push(range);
}

pub fn remove_user_pointer(range: &Range<u64>) {
    let pointers = &mut current().user_pointers;
    pointers.iter().position(|other| other == range).map(|index| pointers.swap_remove(index));
}

pub fn set(range: Range<u64>, list: &[Attribute]) -> Result {
    check(&range)?;
    let has = |kind| list.iter().any(|attribute| attribute.kind == kind);
    // Managed memory is populated too, but tests allocate gigabytes that they never touch.
    if has(ACCESS_IN_PLACE) && !xnack_mode(None)? && !is_readable(&range) {
        return Err(Errno::EFAULT);
    }
    let (mut svm, Machine { counters, space, .. }) = (current(), machine());
    let pieces = svm.pieces(&range);
    let is_runtime_s = list.iter().any(|it| it.kind == SET_FLAGS && it.value & EXECUTABLE != 0);
    let was_managed = pieces.iter().any(|(_, attributes)| attributes.is_managed);
    let is_new = has(ACCESS) && !is_runtime_s && !was_managed;
    counters.managed_allocations.add(is_new.into());
    counters.prefetches.add((was_managed && has(PREFETCH_LOCATION)).into());
    counters.advice.add((was_managed && !has(PREFETCH_LOCATION)).into());
    for (piece, mut attributes) in pieces {
        list.iter().try_for_each(|attribute| attributes.set(*attribute))?;
        attributes.is_managed |= is_new;
        // The driver leaves a range mapped that loses its access, until it is next evicted.
        if attributes.is_accessible() {
            space.share(piece.clone());
        }
        svm.ranges.insert(piece, attributes);
    }
    Ok(())
}

/// Answers with what all of the range has in common.
pub fn get(range: Range<u64>, list: &mut [Attribute]) -> Result {
    check(&range)?;
    let pieces = current().pieces(&range);
    let all = || pieces.iter().map(|(_, attributes)| attributes);
    let common = |field: &dyn Fn(&Attributes) -> u32, otherwise| {
        all().map(field).reduce(|a, b| if a == b { a } else { otherwise }).unwrap_or(otherwise)
    };
    for Attribute { kind, value } in list {
        match *kind {
            PREFERRED_LOCATION => *value = common(&|it| it.preferred, UNDEFINED),
            PREFETCH_LOCATION => *value = common(&|it| it.prefetched, UNDEFINED),
            ACCESS => {
                let device = device_of(*value)?;
                *kind = common(&|it| it.access[device], NO_ACCESS);
            }
            SET_FLAGS => *value = all().fold(u32::MAX, |set, it| set & it.flags),
            CLEAR_FLAGS => *value = all().fold(u32::MAX, |clear, it| clear & !it.flags),
            GRANULARITY => *value = all().map(|it| it.granularity).min().unwrap_or(0),
            _ => return Err(Errno::EINVAL),
        }
    }
    Ok(())
}

fn check(range: &Range<u64>) -> Result {
    match () {
        _ if !platform().has_svm => Err(Errno::EPERM),
        _ if range.is_empty() => Err(Errno::EINVAL),
        _ if !CpuAddress::is_mapped(range) => Err(Errno::EFAULT),
        _ if buffer::overlaps(range) => Err(Errno::EADDRINUSE),
        _ => Ok(()),
    }
}

/// Faults the pages in, as the driver does.
fn is_readable(range: &Range<u64>) -> bool {
    CpuAddress::if_readable(range.start, range.end - range.start).is_some()
}

fn intersection(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}
