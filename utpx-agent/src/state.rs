//! The agent's process-wide state: dormant during an injection, disabled in a forked child, or
//! exiting.

use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::sys;

static DORMANT: AtomicBool = AtomicBool::new(false);
static DISABLED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);
/// Held shared around the driver calls that no thread of the program is waiting for.
static BACKGROUND_CALLS: RwLock<()> = RwLock::new(());

/// Dormant hooks forward every call, so it is harmless that only some of them are installed.
pub fn set_dormant(dormant: bool) {
    DORMANT.store(dormant, Ordering::SeqCst);
}

pub fn is_dormant() -> bool {
    DORMANT.load(Ordering::SeqCst)
}

/// Permanently makes every hook and interposer forward its calls.
pub fn disable() {
    DISABLED.store(true, Ordering::Relaxed);
}

pub fn is_disabled() -> bool {
    DISABLED.load(Ordering::Relaxed)
}

/// Registers the handlers of `fork` and `exit`, once. The GPU driver must have started.
pub fn watch_fork_and_exit() {
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    // Neither the driver nor the mirror's threads and mappings survive in a child.
    extern "C" fn forked() {
        disable();
    }
    // Registered after the driver's and its runtime's own handlers, so it runs before them.
    extern "C" fn exiting() {
        EXITING.store(true, Ordering::Release);
        // A forked child may inherit the lock without the thread that holds it.
        if !is_disabled() {
            drop(BACKGROUND_CALLS.write());
        }
    }
    if !REGISTERED.swap(true, Ordering::AcqRel) {
        sys::in_forked_child(forked);
        sys::at_exit(exiting);
    }
}

pub fn is_exiting() -> bool {
    EXITING.load(Ordering::Acquire)
}

/// Runs `body` so that the driver cannot shut down meanwhile. `None` if the process is exiting.
pub fn unless_exiting<T>(body: impl FnOnce() -> T) -> Option<T> {
    let _shared = BACKGROUND_CALLS.read();
    (!is_exiting()).then(body)
}
