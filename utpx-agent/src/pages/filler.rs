//! Threads that make huge pages just ahead of a host that is filling a large, new allocation.
//!
//! A first touch of shared memory costs several times what writing the page does, and the kernel
//! gives a memfd huge pages only on request. Nothing depends on these threads: they create
//! zeroed pages in unwatched memory, which reads as zeros anyway.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};

use utpx_mirror::GRANULE;
use utpx_mirror::addr::{HostAddr, PAGE, Span};

use super::arena::Arena;
use super::front::{Fill, Progress};
use crate::{boundary, sys};

/// A smaller allocation is full before a front could get ahead.
const MIN_LEN: u64 = 4 * GRANULE;
const MAX_FILLS: usize = 256;
const MAX_THREADS: usize = 4;
/// All fronts together lead by at most this, plus a 32nd of what the host has reached.
const BASE_LEAD: u64 = 20 * GRANULE;
/// Between two looks. It grows with the time for which nothing has happened.
const MIN_PAUSE: Duration = Duration::from_micros(200);
const MAX_PAUSE: Duration = Duration::from_millis(250);

pub struct Filler {
    arena: Arc<Arena>,
    started: Once,
    board: Mutex<Board>,
    /// For the thread that keeps looking, for the others, and for `stop_prefault`.
    added: Condvar,
    more: Condvar,
    done: Condvar,
}

struct Board {
    /// By the allocation's start.
    fills: BTreeMap<HostAddr, Fill>,
    in_hand: Vec<Span>,
    reached: u64,
    last_event: Instant,
}

struct Eyes<'a> {
    arena: &'a Arena,
    pagemap: File,
}

impl Progress for Eyes<'_> {
    fn first_run(&self, span: Span) -> Option<Span> {
        self.arena.first_present(span).ok().flatten()
    }

    fn is_mapped(&self, page: HostAddr) -> bool {
        let mut entry = [0; 8];
        self.pagemap.read_exact_at(&mut entry, page.0 / PAGE * 8).is_ok()
            && u64::from_ne_bytes(entry) >> 63 == 1
    }
}

impl Filler {
    pub fn new(arena: Arc<Arena>) -> Arc<Filler> {
        let (fills, in_hand) = Default::default();
        let board = Mutex::new(Board { fills, in_hand, reached: 0, last_event: Instant::now() });
        let (added, more, done) = Default::default();
        Arc::new(Filler { arena, started: Once::new(), board, added, more, done })
    }

    pub fn expect(self: &Arc<Self>, span: Span) {
        let span = span.shrink_to(GRANULE);
        if span.len() < MIN_LEN {
            return;
        }
        let mut board = self.board();
        if board.fills.values().filter(|fill| !fill.is_over()).count() < MAX_FILLS {
            board.fills.insert(span.start, Fill::new(span));
            board.last_event = Instant::now();
        }
        drop(board);
        self.added.notify_one();
        self.started.call_once(|| {
            for index in 0..(sys::cpu_count() / 2).clamp(1, MAX_THREADS) {
                let filler = self.clone();
                let _ = sys::spawn(c"utpx-filler", move || {
                    boundary::enter_own_thread(|| filler.run(index == 0))
                });
            }
        });
    }

    /// Stops making pages in `span`, and returns where some may have been made.
    pub fn stop_prefault(&self, span: Span) -> Vec<Span> {
        let mut board = self.board();
        let fills = board.fills.extract_if(span.start..span.end, |_, _| true);
        let made: Vec<_> =
            fills.flat_map(|(_, it)| it.handed_out.runs().collect::<Vec<_>>()).collect();
        while board.in_hand.iter().any(|step| span.covers(*step)) {
            board = self.done.wait(board).expect("a panic ends the process");
        }
        made
    }

    fn run(&self, keeps_looking: bool) {
        // With descriptors of its own, the thread neither takes a number from the program nor is
        // hurt when the program closes one.
        let pagemap = sys::keep_only_descriptor(self.arena.descriptor())
            .ok()
            .and_then(|()| File::open("/proc/thread-self/pagemap").ok());
        let Some(pagemap) = pagemap else { return };
        let eyes = Eyes { arena: &self.arena, pagemap };
        let mut board = self.board();
        loop {
            let began = Instant::now();
            if let Some(step) = board.next(&eyes, keeps_looking) {
                board.in_hand.push(step);
                drop(board);
                self.more.notify_one();
                self.arena.make_huge(step);
                board = self.board();
                board.in_hand.retain(|other| *other != step);
                self.done.notify_all();
            } else if !keeps_looking {
                board = self.more.wait(board).expect("a panic ends the process");
            } else if board.fills.values().all(Fill::is_over) {
                board = self.added.wait(board).expect("a panic ends the process");
            } else {
                let pause = (board.last_event.elapsed() / 8).max(4 * began.elapsed());
                let waited = self.added.wait_timeout(board, pause.clamp(MIN_PAUSE, MAX_PAUSE));
                board = waited.expect("a panic ends the process").0;
            }
        }
    }

    fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().expect("a panic ends the process")
    }
}

impl Board {
    fn next(&mut self, eyes: &Eyes<'_>, discovers: bool) -> Option<Span> {
        let mut lead = 0;
        for fill in self.fills.values_mut() {
            if discovers {
                fill.discover(eyes);
            }
            self.reached += fill.follow(eyes);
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
