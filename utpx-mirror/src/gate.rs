//! The two locks around the mirror's records.
//!
//! The gate keeps admitted work and faults apart: work holds it shared until it is queued, and
//! whatever opens or closes pages holds it exclusively. Either can wait long for the GPU, and so
//! for a host function. The records have a lock of their own, which is never held during such a wait,
//! so that the host function's faults can be served meanwhile.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::state::State;
use super::{Device, Error, HostPages};

pub type Shared<'a> = RwLockReadGuard<'a, ()>;
pub type Exclusive<'a> = RwLockWriteGuard<'a, ()>;

const UNPOISONED: &str = "a panic ends the process";

pub struct Gate<D, P> {
    gate: RwLock<()>,
    state: RwLock<State<D, P>>,
    device: D,
    pub environment: &'static dyn crate::Environment,
    /// Copies of what the records say, to be read without a lock.
    in_use: AtomicBool,
    has_shadow_copies: AtomicBool,
    expects_readback: AtomicBool,
    admits_any_kernel: AtomicBool,
    /// Roughly: threads that launch at once may count as one.
    kernels: AtomicU64,
}

impl<D: Device, P: HostPages> Gate<D, P> {
    pub fn new(state: State<D, P>) -> Self {
        Gate {
            gate: RwLock::new(()),
            environment: state.environment,
            device: state.device.clone(),
            state: RwLock::new(state),
            in_use: AtomicBool::new(false),
            has_shadow_copies: AtomicBool::new(false),
            expects_readback: AtomicBool::new(false),
            admits_any_kernel: AtomicBool::new(false),
            kernels: AtomicU64::new(0),
        }
    }

    pub fn device(&self) -> &D {
        &self.device
    }

    pub fn in_use(&self) -> bool {
        self.in_use.load(Ordering::Acquire)
    }

    pub fn has_shadow_copies(&self) -> bool {
        self.has_shadow_copies.load(Ordering::SeqCst)
    }

    pub fn expects_readback(&self) -> bool {
        self.expects_readback.load(Ordering::Relaxed)
    }

    /// Ask with the gate held.
    pub fn admits_any_kernel(&self) -> bool {
        self.admits_any_kernel.load(Ordering::SeqCst) && !self.has_shadow_copies()
    }

    pub fn kernels(&self) -> u64 {
        self.kernels.load(Ordering::Relaxed)
    }

    pub fn count_kernel(&self) {
        self.kernels.store(self.kernels() + 1, Ordering::Relaxed);
    }

    pub fn shared(&self) -> Shared<'_> {
        self.gate.read().expect(UNPOISONED)
    }

    /// std's lock makes new readers wait for a waiting writer, which gives faults priority.
    pub fn exclusive(&self) -> Exclusive<'_> {
        self.environment.defer_cancellation();
        self.gate.write().expect(UNPOISONED)
    }

    /// For what is worth doing only if nobody else is at the gate.
    pub fn try_exclusive(&self) -> Option<Exclusive<'_>> {
        self.gate.try_write().ok()
    }

    pub fn read(&self) -> RwLockReadGuard<'_, State<D, P>> {
        self.state.read().expect(UNPOISONED)
    }

    pub fn try_read(&self) -> Option<RwLockReadGuard<'_, State<D, P>>> {
        self.state.try_read().ok()
    }

    /// A change that does not wait for the program's work.
    pub fn write<T>(&self, change: impl FnOnce(&mut State<D, P>) -> T) -> T {
        self.environment.defer_cancellation();
        let mut state = self.state.write().expect(UNPOISONED);
        state.drained = false;
        state.changes += 1;
        let result = change(&mut state);
        self.in_use.store(!state.allocations.is_empty(), Ordering::Release);
        self.admits_any_kernel.store(state.admits_any_kernel(), Ordering::SeqCst);
        self.has_shadow_copies.store(!state.loans.is_empty(), Ordering::SeqCst);
        self.expects_readback.store(!state.habits.is_empty(), Ordering::Relaxed);
        result
    }

    /// Says that a loan may exist from now on. This must come before its download, so that whoever
    /// has seen a kernel finish and finds no loan knows that any later one has that kernel's results.
    pub fn expect_loan(&self, _: &mut State<D, P>) {
        self.has_shadow_copies.store(true, Ordering::SeqCst);
    }

    /// Makes a change. If it needs the program's work to be over, that is waited for and the change
    /// is made again, so whatever it does before asking must be safe to repeat.
    pub fn change<T>(
        &self,
        _: &Exclusive<'_>,
        mut change: impl FnMut(&mut State<D, P>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match self.write(&mut change) {
            Err(Error::Busy) => {
                // Any error is met again, where it matters, by the change's own wait.
                let _ = self.device.wait_for_program();
                self.write(|state| {
                    state.drained = true;
                    change(state)
                })
            }
            result => result,
        }
    }
}

impl<D: Device, P: HostPages> State<D, P> {
    /// Asks for all admitted work to be over; see [`Gate::change`].
    pub fn wait_for_program(&mut self) -> Result<(), Error> {
        if !self.drained {
            return Err(Error::Busy);
        }
        self.write_back()?;
        Ok(self.device.wait_for_program()?)
    }
}
