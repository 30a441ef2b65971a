//! Cleaning up after a call that may never return.

#![allow(unsafe_code)]

use std::ffi::c_void;

use crate::sys::{_pthread_cleanup_pop, _pthread_cleanup_push, CleanupBuffer};

/// Runs `cleanup` after `body`, even if the thread is cancelled in it or a signal handler jumps out
/// of it. Rust does not promise that of a destructor.
pub fn finally<T, F: Fn()>(cleanup: F, body: impl FnOnce() -> T) -> T {
    unsafe extern "C" fn run<F: Fn()>(cleanup: *const c_void) {
        // SAFETY: it is the `F` below, whose frame is still there.
        unsafe { (*cleanup.cast::<F>())() }
    }

    let mut link = CleanupBuffer::uninit();
    // SAFETY: glibc unlinks it before this frame goes, by either of those ways or below.
    unsafe { _pthread_cleanup_push(&raw mut link, run::<F>, (&raw const cleanup).cast()) };
    let result = body();
    // SAFETY: it is the thread's newest link again.
    unsafe { _pthread_cleanup_pop(&raw mut link, 1) };
    result
}
