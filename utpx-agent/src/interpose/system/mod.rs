//! The calls by which a program lets the kernel use its memory, or changes the mappings under it.
//!
//! A handler's frames have no destructors while it is in the hidden function, so a cancellation or a
//! `longjmp` may pass through them.

mod aio;
mod buffers;
mod entry;
mod limits;
mod mappings;
mod memory;
mod raw;
mod table;
mod uring;

use std::sync::atomic::{AtomicBool, Ordering};

/// Finds libc's functions. A library's constructor can make a mirror before the agent's has run.
pub fn prepare() {
    // Not a `Once`: a thread that holds the loader's lock would wait for one that needs it.
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Ordering::Acquire) {
        table::LIBC.iter().for_each(|export| _ = export.prepare());
        DONE.store(true, Ordering::Release);
    }
}

#[allow(unsafe_code)]
#[ctor::ctor(unsafe)]
fn prepare_at_start() {
    prepare();
}
