//! Downloads what a forked child will inherit, before the GPU library locks itself for the fork.

use std::sync::Once;

use crate::runtime::{access, heap};
use crate::{boundary, state, sys};

/// Call it once the GPU library has started: a handler that is registered later runs earlier.
pub fn register_download() {
    static DONE: Once = Once::new();
    DONE.call_once(|| sys::before_fork(download));
}

extern "C" fn download() {
    if boundary::is_program() {
        boundary::enter(|| {
            // A host function is GPU work that is still running, and may not call the library.
            for engine in access::engines().filter(|_| !access::in_host_function()) {
                state::unless_exiting(|| engine.mirror().fetch_for_snapshot(snapshot_limit()));
            }
        });
    }
}

/// How many bytes a child gets a copy of. Heap blocks, unlike managed memory, are its to use.
pub fn snapshot_limit() -> u64 {
    (32 << 20) + heap::live_bytes().min(1 << 30)
}
