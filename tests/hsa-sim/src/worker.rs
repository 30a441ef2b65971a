//! The library's threads, which simulate hardware and so must never wait for the program.
//!
//! The standard library's threads and channels register thread-local destructors, which takes the
//! dynamic loader's lock. `dlclose` holds that lock while HIP waits for the GPU, so they would
//! deadlock.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Condvar, Mutex};

use gpu_sim::lock;

type Body = Box<dyn FnOnce() + Send>;

pub fn spawn(body: impl FnOnce() + Send + 'static) {
    extern "C" fn start(body: *mut c_void) -> *mut c_void {
        // SAFETY: this is the box that `spawn` gave up, and only this thread has it.
        let body = unsafe { Box::from_raw(body.cast::<Body>()) };
        body();
        ptr::null_mut()
    }

    let (mut thread, body) = (0, Box::into_raw(Box::new(Box::new(body) as Body)));
    // SAFETY: `start` expects this argument, and the thread is detached once, after it is created.
    let started = unsafe {
        libc::pthread_create(&raw mut thread, ptr::null(), start, body.cast()) == 0
            && libc::pthread_detach(thread) == 0
    };
    assert!(started, "cannot start a thread");
}

/// A thread that does jobs in order, for as long as the process lives.
pub struct Worker<Job> {
    jobs: Mutex<VecDeque<Job>>,
    added: Condvar,
}

impl<Job: Send> Worker<Job> {
    pub fn start(serve: impl Fn(Job) + Send + 'static) -> &'static Self {
        let worker: &Self =
            Box::leak(Box::new(Self { jobs: Mutex::default(), added: Condvar::new() }));
        spawn(move || {
            loop {
                serve(worker.next());
            }
        });
        worker
    }

    pub fn push(&self, job: Job) {
        lock(&self.jobs).push_back(job);
        self.added.notify_one();
    }

    fn next(&self) -> Job {
        let jobs = self.added.wait_while(lock(&self.jobs), |jobs| jobs.is_empty());
        jobs.expect("a panic ends the process").pop_front().expect("the wait ended on a job")
    }
}
