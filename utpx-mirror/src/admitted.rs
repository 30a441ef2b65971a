//! The way of GPU work through the gate. Work that finds its memory ready takes the gate shared and
//! nothing more; other work closes it first, for the changes that `admit` makes.

use std::sync::RwLockWriteGuard;
use std::time::{Duration, Instant};

use utpx_common::settings::Addressing;

use super::gate::{Exclusive, Gate, Shared};
use super::{Device, Error, HostPages, Mirror, Work};
use crate::addr::HostAddr;

/// How long a thread gets to use the page that it faulted on before another thread's work closes
/// it again. Without this, a thread that launches without pause would starve it.
const GRACE: Duration = Duration::from_micros(200);
/// The most that work waits for threads that keep faulting.
const MAX_YIELD: Duration = Duration::from_millis(2);

/// Holds the gate open. Queue the work, tell the device of it, then drop this.
pub struct Admitted<'a, D, P> {
    gate: &'a Gate<D, P>,
    /// Under `same`, nothing is translated.
    rewrites: bool,
    _open: Shared<'a>,
}

impl<D: Device, P: HostPages> Mirror<D, P> {
    /// Puts the memory that `work` may use on the device.
    #[inline]
    pub fn admit(&self, work: Work<'_>) -> Result<Admitted<'_, D, P>, Error> {
        let admitted = |_open| Admitted {
            gate: &self.gate,
            rewrites: self.addressing == Addressing::Rewrite,
            _open,
        };
        let shared = self.gate.shared();
        if let Work::Kernel(_) = work {
            self.gate.count_kernel();
            if self.gate.admits_any_kernel() {
                return Ok(admitted(shared));
            }
        }
        if self.gate.read().is_ready(work)? {
            return Ok(admitted(shared));
        }
        drop(shared);
        self.prepare(work).map(admitted)
    }

    #[inline(never)]
    fn prepare(&self, work: Work<'_>) -> Result<Shared<'_>, Error> {
        let thread = self.gate.environment.thread_id();
        let exclusive = self.exclusive_after_grace(thread);
        self.gate.change(&exclusive, |state| {
            state.last_closer = thread;
            state.prepare(work)
        })?;
        Ok(RwLockWriteGuard::downgrade(exclusive))
    }

    fn exclusive_after_grace(&self, thread: u32) -> Exclusive<'_> {
        let mut since = None;
        loop {
            let exclusive = self.gate.exclusive();
            let recent = self.gate.read().last_fault.filter(|(_, at)| at.elapsed() < GRACE);
            if recent.is_none_or(|(faulted, _)| faulted == thread)
                || since.get_or_insert_with(Instant::now).elapsed() > MAX_YIELD
            {
                return exclusive;
            }
            // One instruction can need two pages, so further faults must be served meanwhile.
            drop(exclusive);
            std::thread::sleep(GRACE);
        }
    }
}

impl<D: Device, P: HostPages> Admitted<'_, D, P> {
    /// The address that the GPU must use for `word`: `word` itself, unless it points into a
    /// mirror or just past one.
    pub fn translate(&self, word: u64) -> u64 {
        let device = self.rewrites.then(|| self.gate.read().device_address(HostAddr(word)));
        device.flatten().map_or(word, |addr| addr.0)
    }
}
