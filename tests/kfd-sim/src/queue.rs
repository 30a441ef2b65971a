//! Queues: rings that the runtime fills, each processed in order by its own thread.
//!
//! Ringing a doorbell is a plain store, so a scheduler thread polls for new work. A queue that was
//! idle starts late, so that a missing wait shows as a wrong value.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Condvar, Mutex, Once};
use std::thread::sleep;

use gpu_sim::lock;
use nix::errno::Errno;

use crate::ioctl::Result;
use crate::memory::Word;
use crate::process::{machine, platform};
use crate::thread::{self, Backoff};
use crate::{aql, notifier, sdma, svm};

const AQL: u32 = 2;
const HIGH_PRIORITY: u32 = 11;

pub struct Ring {
    pub start: u64,
    pub len: u64,
    /// The addresses of the two counts: of packets in an AQL queue, and of bytes in an SDMA one.
    pub written: u64,
    pub read: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Running,
    Ended,
}

pub struct Queue {
    pub device: usize,
    pub ring: Ring,
    written: Word,
    read: Word,
    phase: Mutex<Phase>,
    changed: Condvar,
    is_destroyed: AtomicBool,
    must_stall: AtomicBool,
}

static QUEUES: Mutex<BTreeMap<u32, Arc<Queue>>> = Mutex::new(BTreeMap::new());

pub fn start_scheduler() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        notifier::enable();
        thread::spawn(|| {
            let mut backoff = Backoff::default();
            loop {
                svm::apply_changes();
                if lock(&QUEUES).values().filter(|queue| queue.wake()).count() > 0 {
                    backoff = Backoff::default();
                }
                backoff.pause();
            }
        });
    });
}

pub fn create(device: usize, kind: u32, ring: Ring) -> u32 {
    static NEXT_ID: AtomicU32 = AtomicU32::new(0);
    let queue = Arc::new(Queue {
        device,
        written: Word::at(ring.written),
        read: Word::at(ring.read),
        ring,
        phase: Mutex::new(Phase::Idle),
        changed: Condvar::new(),
        is_destroyed: AtomicBool::new(false),
        must_stall: AtomicBool::new(false),
    });
    let id = NEXT_ID.fetch_add(1, SeqCst);
    lock(&QUEUES).insert(id, Arc::clone(&queue));
    thread::spawn(move || queue.serve(if kind == AQL { aql::step } else { sdma::step }));
    id
}

pub fn set_priority(id: u32, priority: u32) -> Result {
    let queues = lock(&QUEUES);
    queues.get(&id).ok_or(Errno::EINVAL)?.must_stall.store(priority >= HIGH_PRIORITY, SeqCst);
    Ok(())
}

/// Packets that have not started are dropped.
pub fn destroy(id: u32) -> Result {
    let queue = lock(&QUEUES).remove(&id).ok_or(Errno::EINVAL)?;
    queue.is_destroyed.store(true, SeqCst);
    let phase = lock(&queue.phase);
    queue.changed.notify_all();
    drop(queue.changed.wait_while(phase, |phase| *phase != Phase::Ended));
    Ok(())
}

impl Queue {
    /// Polls until `is_ready`. Returns `None` if the queue is destroyed first.
    pub fn wait_until(&self, is_ready: impl Fn() -> bool) -> Option<()> {
        let mut backoff = Backoff::default();
        while !is_ready() {
            (!self.is_destroyed.load(SeqCst)).then(|| backoff.pause())?;
        }
        Some(())
    }

    /// The packets up to `position` are done with.
    pub fn advance_to(&self, position: u64) {
        self.read.long().store(position, SeqCst);
    }

    fn position(&self) -> Option<u64> {
        Some(self.read.long().load(SeqCst)).filter(|read| *read < self.written.long().load(SeqCst))
    }

    /// Returns whether there was work for a queue that was idle.
    fn wake(&self) -> bool {
        let mut phase = lock(&self.phase);
        let is_woken = *phase == Phase::Idle && self.position().is_some();
        if is_woken {
            *phase = Phase::Running;
            self.changed.notify_all();
        }
        is_woken
    }

    fn serve(&self, step: fn(&Queue, u64) -> Option<()>) {
        let is_live = || !self.is_destroyed.load(SeqCst);
        while is_live() {
            let is_idle = |phase: &mut Phase| *phase == Phase::Idle && is_live();
            drop(self.changed.wait_while(lock(&self.phase), is_idle));
            sleep(machine().settings.some_lag());
            if self.must_stall.swap(false, SeqCst) {
                sleep(platform().stall);
            }
            while let Some(position) = self.position().filter(|_| is_live()) {
                svm::wait_for_restore();
                step(self, position);
            }
            *lock(&self.phase) = Phase::Idle;
        }
        *lock(&self.phase) = Phase::Ended;
        self.changed.notify_all();
    }
}
