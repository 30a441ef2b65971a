//! What the libc interposers need to know about the program's view of an arena, without a lock.

use std::sync::atomic::{AtomicBool, Ordering};

pub struct ArenaView {
    serves_system_calls: bool,
    reserved_bytes: u64,
    is_restricted: AtomicBool,
}

impl ArenaView {
    pub fn new(serves_system_calls: bool, reserved_bytes: u64) -> ArenaView {
        ArenaView { serves_system_calls, reserved_bytes, is_restricted: AtomicBool::new(false) }
    }

    /// Whether a fault in a system call is served. If not, the call fails with `EFAULT`.
    pub fn serves_system_calls(&self) -> bool {
        self.serves_system_calls
    }

    /// The address space that the arena takes, whatever the program allocates.
    pub fn reserved_bytes(&self) -> u64 {
        self.reserved_bytes
    }

    /// Whether the program has ever taken a permission from a mirror with `mprotect`.
    pub fn is_restricted(&self) -> bool {
        self.is_restricted.load(Ordering::Relaxed)
    }

    pub fn note_restriction(&self) {
        self.is_restricted.store(true, Ordering::Relaxed);
    }
}
