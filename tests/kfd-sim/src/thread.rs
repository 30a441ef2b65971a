//! The library's threads, which simulate hardware and so must never wait for the program.
//!
//! The standard library's threads register thread-local destructors, which takes the
//! dynamic loader's lock. `dlclose` holds that lock while HIP waits for the GPU, so they would
//! deadlock.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

type Body = Box<dyn FnOnce() + Send>;

pub fn spawn(body: impl FnOnce() + Send + 'static) {
    extern "C" fn start(body: *mut c_void) -> *mut c_void {
        // SAFETY: this is the box that `spawn` gave up, and only this thread has it.
        let body = unsafe { Box::from_raw(body.cast::<Body>()) };
        body();
        ptr::null_mut()
    }

    // Hardware takes none of the program's signals. Under XNACK it may fault on the program's pages.
    let mut blocked = SigSet::all();
    blocked.remove(Signal::SIGSEGV);
    let mask = blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK).expect("the mask is valid");
    let (mut thread, body) = (0, Box::into_raw(Box::new(Box::new(body) as Body)));
    // SAFETY: `start` expects this argument, and the thread is detached once, after it is created.
    let started = unsafe {
        libc::pthread_create(&raw mut thread, ptr::null(), start, body.cast()) == 0
            && libc::pthread_detach(thread) == 0
    };
    mask.thread_set_mask().expect("the mask is valid");
    assert!(started, "cannot start a thread");
}

/// Sleeps between polls, for longer the longer nothing has happened.
#[derive(Default)]
pub struct Backoff(u64);

impl Backoff {
    pub fn pause(&mut self) {
        self.0 += 1;
        std::thread::sleep(Duration::from_micros((20 + self.0 * 4).min(1000)));
    }
}
