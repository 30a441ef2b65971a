//! Cleanup after a call that may never return.

#![allow(unsafe_code)]

use std::ffi::c_void;

use crate::sys::{_pthread_cleanup_pop, _pthread_cleanup_push, CleanupBuffer};

/// Runs `cleanup` after `body`, even if the thread is cancelled in it or a signal handler calls
/// `longjmp` out of it. Rust does not guarantee that for a destructor.
pub fn finally<T, F: Fn()>(cleanup: F, body: impl FnOnce() -> T) -> T {
    unsafe extern "C" fn run<F: Fn()>(cleanup: *const c_void) {
        // SAFETY: it is the `F` below, whose frame is still there.
        unsafe { (*cleanup.cast::<F>())() }
    }

    let mut buffer = CleanupBuffer::uninit();
    // SAFETY: the handler is popped before this frame ends: by glibc in those cases, or below.
    unsafe { _pthread_cleanup_push(&raw mut buffer, run::<F>, (&raw const cleanup).cast()) };
    let result = body();
    // SAFETY: it is the thread's newest cleanup handler again.
    unsafe { _pthread_cleanup_pop(&raw mut buffer, 1) };
    result
}
