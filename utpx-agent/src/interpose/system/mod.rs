//! Wrappers of the calls that let the kernel use the program's memory, or that change its mappings.
//!
//! A handler's frames have no destructors while it is in the real function, so a cancellation or a
//! `longjmp` may pass through them.

mod aio;
mod buffers;
mod entry;
mod heap;
mod limits;
mod locks;
mod mappings;
mod memory;
mod raw;
mod table;
mod uring;

use std::sync::atomic::{AtomicBool, Ordering};

static PREPARED: AtomicBool = AtomicBool::new(false);

fn is_prepared() -> bool {
    PREPARED.load(Ordering::Acquire)
}

/// Finds libc's functions, which is not safe in a signal handler.
#[allow(unsafe_code)]
#[ctor::ctor(unsafe)]
fn prepare() {
    table::LIBC.iter().for_each(|export| export.prepare());
    PREPARED.store(true, Ordering::Release);
}
