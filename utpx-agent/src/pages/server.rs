//! The threads that serve page faults. If serving fails, the process aborts, so it never hangs or
//! reads stale pages.
//!
//! An ordinary fault can wait for a host function, which can itself fault. So there are two server
//! threads, and at most one of them serves ordinary faults at a time.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::sleep;
use std::time::Duration;

use utpx_mirror::{Fault, PagesError};

use super::arena::Arena;
use super::protection::Protection;
use crate::log::log;
use crate::{boundary, sys};

/// A fault that takes between one and two of these periods causes a warning.
const STALL_PERIOD: Duration = Duration::from_secs(2);

pub struct FaultSource {
    pub(super) protection: &'static dyn Protection,
    pub(super) arena: Arc<Arena>,
}

pub trait FaultHandler: Sync {
    /// Whether an ordinary fault could be waiting for this one.
    fn is_urgent(&self, fault: Fault) -> bool;
    /// Returns whether the fault was the mirror's.
    fn serve(&self, fault: Fault, urgent: bool) -> bool;
    /// Does one step of read-ahead. Returns whether there may be more.
    fn work_ahead(&self) -> bool;
    fn fail(&self, error: PagesError) -> !;
}

struct Servers {
    protection: &'static dyn Protection,
    arena: Arc<Arena>,
    handler: &'static dyn FaultHandler,
    /// The ordinary faults that are waiting; `None` while no thread is serving one.
    queue: Mutex<Option<VecDeque<Fault>>>,
    /// Odd while a thread is serving an ordinary fault, or is reading ahead.
    progress: AtomicU64,
}

impl FaultSource {
    pub fn start(self, handler: &'static dyn FaultHandler) -> io::Result<()> {
        let FaultSource { protection, arena } = self;
        let (queue, progress) = Default::default();
        let servers = Servers { protection, arena, handler, queue, progress };
        let servers: &Servers = Box::leak(Box::new(servers));
        for _ in 0..2 {
            sys::spawn(c"utpx-faults", || boundary::enter_own_thread(|| servers.run()))?;
        }
        sys::spawn(c"utpx-watchdog", || servers.warn_of_a_stall())?;
        protection.start(servers.arena.span())
    }
}

impl Servers {
    fn run(&self) {
        loop {
            let fault =
                self.protection.next_fault().unwrap_or_else(|error| self.handler.fail(error));
            if self.arena.permissions().forbid(fault) {
                let woken = self.protection.wake(fault.addr.page());
                woken.unwrap_or_else(|error| self.handler.fail(error));
                self.protection.answer(fault, false);
                continue;
            }
            if self.handler.is_urgent(fault) {
                self.protection.answer(fault, self.handler.serve(fault, true));
                continue;
            }
            let mut queue = self.queue();
            let is_first = queue.is_none();
            queue.get_or_insert_default().push_back(fault);
            drop(queue);
            if is_first {
                self.serve_queue();
            }
        }
    }

    /// Faults have priority over read-ahead.
    fn serve_queue(&self) {
        let mut may_work_ahead = true;
        loop {
            let mut queue = self.queue();
            let next = queue.as_mut().and_then(VecDeque::pop_front);
            if next.is_none() && !may_work_ahead {
                *queue = None;
                return;
            }
            drop(queue);
            may_work_ahead = next.is_some() || self.timed(|| self.handler.work_ahead());
            if let Some(fault) = next {
                self.protection.answer(fault, self.timed(|| self.handler.serve(fault, false)));
            }
        }
    }

    /// Runs work that blocks other faults, so that `warn_of_a_stall` can time it.
    fn timed(&self, work: impl FnOnce() -> bool) -> bool {
        self.progress.fetch_add(1, Ordering::Relaxed);
        let result = work();
        self.progress.fetch_add(1, Ordering::Relaxed);
        result
    }

    fn queue(&self) -> MutexGuard<'_, Option<VecDeque<Fault>>> {
        self.queue.lock().expect("a panic ends the process")
    }

    fn warn_of_a_stall(&self) {
        loop {
            let before = self.progress.load(Ordering::Relaxed);
            sleep(STALL_PERIOD);
            if before % 2 == 1 && before == self.progress.load(Ordering::Relaxed) {
                return log!(
                    Warn,
                    "the host has waited seconds to use managed memory, for GPU work that is still \
                     running; if that work is itself waiting for the host, neither will go on: run \
                     with UTPX_MODE=HOST"
                );
            }
        }
    }
}
