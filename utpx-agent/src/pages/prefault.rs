//! Threads that allocate huge pages just ahead of the host as it fills a large, new allocation.
//!
//! The first touch of a shmem page costs several times as much as writing it, and the kernel gives
//! a memfd huge pages only on request. Correctness does not depend on these threads: they create
//! zeroed pages in unwatched memory, which reads as zeros anyway.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};

use utpx_mirror::GRANULE;
use utpx_mirror::addr::{HostAddr, PAGE, Span};

use super::arena::Arena;
use super::fill::{Fill, Progress};
use crate::{boundary, sys};

/// A smaller allocation is full before prefaulting could get ahead of the host.
const MIN_LEN: u64 = 4 * GRANULE;
const MAX_FILLS: usize = 256;
const MAX_THREADS: usize = 4;
/// The total lead of all cursors is at most this, plus 1/32 of the bytes that the host has reached.
const BASE_LEAD: u64 = 20 * GRANULE;
/// The polling interval, which grows with the idle time.
const MIN_PAUSE: Duration = Duration::from_micros(200);
const MAX_PAUSE: Duration = Duration::from_millis(250);

pub struct Prefaulter {
    arena: Arc<Arena>,
    started: Once,
    schedule: Mutex<Schedule>,
    /// These wake the polling thread, the other workers, and `stop_prefault`, in that order.
    added: Condvar,
    more: Condvar,
    done: Condvar,
}

struct Schedule {
    /// By the allocation's start.
    fills: BTreeMap<HostAddr, Fill>,
    in_progress: Vec<Span>,
    reached: u64,
    last_event: Instant,
}

struct PageResidency<'a> {
    arena: &'a Arena,
    pagemap: File,
}

impl Progress for PageResidency<'_> {
    fn first_run(&self, span: Span) -> Option<Span> {
        self.arena.first_present(span).ok().flatten()
    }

    fn is_mapped(&self, page: HostAddr) -> bool {
        let mut entry = [0; 8];
        self.pagemap.read_exact_at(&mut entry, page.0 / PAGE * 8).is_ok()
            && u64::from_ne_bytes(entry) >> 63 == 1
    }
}

impl Prefaulter {
    pub fn new(arena: Arc<Arena>) -> Arc<Prefaulter> {
        let (fills, in_progress) = Default::default();
        let schedule =
            Mutex::new(Schedule { fills, in_progress, reached: 0, last_event: Instant::now() });
        let (added, more, done) = Default::default();
        Arc::new(Prefaulter { arena, started: Once::new(), schedule, added, more, done })
    }

    pub fn start_prefault(self: &Arc<Self>, span: Span) {
        let span = span.shrink_to(GRANULE);
        if span.len() < MIN_LEN {
            return;
        }
        let mut schedule = self.schedule();
        if schedule.fills.values().filter(|fill| !fill.is_over()).count() < MAX_FILLS {
            schedule.fills.insert(span.start, Fill::new(span));
            schedule.last_event = Instant::now();
        }
        drop(schedule);
        self.added.notify_one();
        self.started.call_once(|| {
            for index in 0..(sys::cpu_count() / 2).clamp(1, MAX_THREADS) {
                let prefaulter = self.clone();
                let _ = sys::spawn(c"utpx-filler", move || {
                    boundary::enter_own_thread(|| prefaulter.run(index == 0))
                });
            }
        });
    }

    /// Stops prefaulting in `span`, and returns the ranges where pages may have been allocated.
    pub fn stop_prefault(&self, span: Span) -> Vec<Span> {
        let mut schedule = self.schedule();
        let fills = schedule.fills.extract_if(span.start..span.end, |_, _| true);
        let made: Vec<_> =
            fills.flat_map(|(_, it)| it.scheduled.runs().collect::<Vec<_>>()).collect();
        while schedule.in_progress.iter().any(|step| span.covers(*step)) {
            schedule = self.done.wait(schedule).expect("a panic ends the process");
        }
        made
    }

    fn run(&self, polls: bool) {
        // With its own descriptor table, the thread neither takes a descriptor number from the
        // program nor is affected when the program closes one.
        let pagemap = sys::keep_only_descriptor(self.arena.descriptor())
            .ok()
            .and_then(|()| File::open("/proc/thread-self/pagemap").ok());
        let Some(pagemap) = pagemap else { return };
        let residency = PageResidency { arena: &self.arena, pagemap };
        let mut schedule = self.schedule();
        loop {
            let began = Instant::now();
            if let Some(step) = schedule.next(&residency, polls) {
                schedule.in_progress.push(step);
                drop(schedule);
                self.more.notify_one();
                self.arena.make_huge(step);
                schedule = self.schedule();
                schedule.in_progress.retain(|other| *other != step);
                self.done.notify_all();
            } else if !polls {
                schedule = self.more.wait(schedule).expect("a panic ends the process");
            } else if schedule.fills.values().all(Fill::is_over) {
                schedule = self.added.wait(schedule).expect("a panic ends the process");
            } else {
                let pause = (schedule.last_event.elapsed() / 8).max(4 * began.elapsed());
                let waited = self.added.wait_timeout(schedule, pause.clamp(MIN_PAUSE, MAX_PAUSE));
                schedule = waited.expect("a panic ends the process").0;
            }
        }
    }

    fn schedule(&self) -> MutexGuard<'_, Schedule> {
        self.schedule.lock().expect("a panic ends the process")
    }
}

impl Schedule {
    fn next(&mut self, residency: &PageResidency<'_>, discovers: bool) -> Option<Span> {
        let mut lead = 0;
        for fill in self.fills.values_mut() {
            if discovers {
                fill.discover(residency);
            }
            self.reached += fill.follow(residency);
            lead += fill.lead();
        }
        if lead >= BASE_LEAD + self.reached / 32 {
            return None;
        }
        let step = self.fills.values_mut().find_map(Fill::next)?;
        self.last_event = Instant::now();
        Some(step)
    }
}
