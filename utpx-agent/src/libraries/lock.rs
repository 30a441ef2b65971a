//! A lock for code that the loader calls.
//!
//! The loader's own lock does not cover the constructors that run at start-up, so two threads can
//! arrive at once. A thread can also re-enter, and a fork can leave the lock held.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::sys;

pub struct Lock<T> {
    /// The holder's process and thread ids, or 0.
    holder: AtomicU64,
    value: Mutex<T>,
}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Lock { holder: AtomicU64::new(0), value: Mutex::new(value) }
    }

    /// Skips `body` if waiting would deadlock.
    pub fn with(&self, body: impl FnOnce(&mut T)) {
        let own = u64::from(std::process::id()) << 32 | u64::from(sys::thread_id());
        while let Err(holder) =
            self.holder.compare_exchange(0, own, Ordering::Acquire, Ordering::Relaxed)
        {
            if holder == own || holder >> 32 != own >> 32 {
                return;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        body(&mut self.value.lock().expect("a panic ends the process"));
        self.holder.store(0, Ordering::Release);
    }
}
