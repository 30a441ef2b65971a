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

use std::sync::Once;

/// Finds libc's functions. A library's constructor can make a mirror before the agent's has run.
pub fn prepare() {
    static DONE: Once = Once::new();
    DONE.call_once(|| table::LIBC.iter().for_each(|export| _ = export.prepare()));
}

#[allow(unsafe_code)]
#[ctor::ctor(unsafe)]
fn prepare_at_start() {
    prepare();
}
