//! Host functions: the program's code, run by the library in a stream's order.
//!
//! Each is wrapped, so that its thread's faults are known for what they are, and so that what it
//! wrote is on the device before the stream goes on.

#![allow(unsafe_code)]

use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use utpx_common::api::Arg;
use utpx_mirror::addr::{HostAddr, PAGE, Span};
use utpx_mirror::{Device, Work};

use super::dialect::Copies;
use super::failure::stop;
use super::ffi::{Code, SUCCESS};
use super::session::Session;
use super::{Runtime, forward, result};
use crate::boundary::ABANDONED;
use crate::hook::{Call, Pointer};
use crate::{boundary, log, sanitizers, sys};

/// The threads that are inside a host function now.
static RUNNING: Mutex<Vec<u32>> = Mutex::new(Vec::new());

struct Callback {
    runtime: &'static Runtime,
    function: u64,
    data: u64,
    /// One in a graph can run any number of times, and is never freed.
    once: bool,
}

impl Callback {
    fn into_raw(self) -> *mut Callback {
        if self.once { Box::into_raw(Box::new(self)) } else { sanitizers::leak(Box::new(self)) }
    }
}

pub fn is_running_on(thread: u32) -> bool {
    running().contains(&thread)
}

fn running() -> MutexGuard<'static, Vec<u32>> {
    RUNNING.lock().expect("a panic ends the process")
}

/// Whether a host function can be given mirrored pages. Otherwise every mirror is demoted first.
fn lends_pages(runtime: &Runtime) -> bool {
    match runtime.driver.dialect.copies_during_host_functions() {
        Copies::Finish => true,
        // A graph that holds device addresses is sure to fault after a demotion.
        Copies::MayHang => {
            runtime.active().is_some_and(|session| (&session.gpu).may_keep_addresses())
        }
        Copies::Hang => false,
    }
}

/// A call that takes a stream, a function and its data, in that order.
pub fn queue(runtime: &'static Runtime, call: &mut Call, with_status: bool) -> Result<(), Code> {
    let (stream, function, data) = (runtime.stream_of(call, Some(0)), call.word(1), call.word(2));
    if function == 0 {
        return forward(call);
    }
    if !lends_pages(runtime) {
        return runtime.forward_unmirrored(call);
    }
    let once = !(runtime.captures.load(Ordering::SeqCst) && runtime.driver.is_capturing(stream));
    let wrapper = if with_status { run_with_status as *const () } else { run as *const () };
    call.set_word(1, wrapper as u64);
    let callback = Callback { runtime, function, data, once }.into_raw();
    call.set_word(2, callback as u64);
    // Once the library has it, it may run and be freed at any time.
    let mut is_taken = false;
    let mut queue = || {
        let code = call.forward();
        is_taken = matches!(code, SUCCESS | ABANDONED);
        code
    };
    let queued = match runtime.active() {
        // Like a kernel, it must find no page open that later work would take for up to date.
        Some(session) => session.submit(Work::Kernel(&[]), stream, |_| queue()),
        None => result(queue()),
    };
    if once && !is_taken {
        // SAFETY: it is the box from above, which nothing else has.
        drop(unsafe { Box::from_raw(callback) });
    }
    queued
}

/// Wraps a graph's host node, whose function and data lie `at` bytes into a structure of `len`
/// bytes.
pub fn node(
    runtime: &'static Runtime,
    call: &mut Call,
    (params, pointer): (Arg, Pointer),
    at: usize,
    len: usize,
) -> Result<(), Code> {
    if !lends_pages(runtime) {
        return runtime.forward_unmirrored(call);
    }
    let mut staged = pointer.stage(len);
    if let [function, data, ..] = &mut staged.words_mut()[at / 8..]
        && *function != 0
    {
        let callback = Callback { runtime, function: *function, data: *data, once: false };
        (*function, *data) = (run as *const () as u64, callback.into_raw() as u64);
    }
    call.set_word(params, staged.address());
    forward(call)
}

extern "C-unwind" fn run(callback: *mut Callback) {
    type Function = extern "C-unwind" fn(u64);
    // SAFETY: the program gave this address as a function of that type.
    around(callback, |function, data| unsafe { mem::transmute::<u64, Function>(function)(data) });
}

extern "C-unwind" fn run_with_status(stream: u64, status: u32, callback: *mut Callback) {
    type Function = extern "C-unwind" fn(u64, u32, u64);
    // SAFETY: as in `run`.
    around(callback, |function, data| unsafe {
        mem::transmute::<u64, Function>(function)(stream, status, data)
    });
}

fn around(callback: *mut Callback, call: impl FnOnce(u64, u64)) {
    boundary::enter(|| {
        // SAFETY: the library hands back the box that this module gave it.
        let Callback { runtime, function, data, once } = unsafe { callback.read() };
        if once {
            // SAFETY: the library has no further use for it.
            drop(unsafe { Box::from_raw(callback) });
        }
        let thread = sys::thread_id();
        // What another function has borrowed may be older than the work that this one follows.
        runtime.session().inspect(|session| recall_elsewhere(session));
        running().push(thread);
        boundary::call_program(|| call(function, data));
        let mut running = running();
        let index = running.iter().position(|other| *other == thread);
        running.swap_remove(index.expect("it was pushed above"));
        drop(running);
        runtime.session().inspect(|session| recall_elsewhere(session));
    });
}

/// The library takes no calls from the thread that runs a host function.
fn recall_elsewhere(session: &'static Session) {
    if session.mirror.has_shadow_copies() {
        // Not a channel: a thread's first wait on one takes the loader's lock.
        let done = Arc::new(OnceLock::new());
        let theirs = done.clone();
        let recall =
            move || _ = theirs.set(boundary::enter_own_thread(|| session.mirror.write_back()));
        if let Err(error) = sys::spawn(c"utpx-recall", recall) {
            log::stop(format_args!(
                "cannot start a thread to upload what a host function wrote: {error}; raise \
                 `ulimit -u`, or run with UTPX_MODE=HOST"
            ));
        }
        done.wait().as_ref().unwrap_or_else(|error| stop(error));
    }
}

/// A call that reads a graph's node back. A host node's function and data then lie `at` bytes into
/// the structure, and must be the program's own: it may change one and set the node again.
pub fn unwrap_node(call: &Call, params: Arg, at: usize) -> Result<(), Code> {
    forward(call)?;
    if let Some(function) = call.pointer(params).map(|pointer| pointer.offset(at))
        && function.read::<u64>() == run as *const () as u64
    {
        // SAFETY: `run` is only ever paired with a `Callback`, and a graph's is never freed.
        let callback = unsafe { &*(function.element(1).read::<u64>() as *const Callback) };
        function.write(callback.function);
        function.element(1).write(callback.data);
    }
    Ok(())
}

/// After any call, since many tell the program that GPU work is over. A page that a running host
/// function has borrowed is open to every thread, and may be older than that work.
pub fn recall_after_call(runtime: &Runtime) {
    if let Some(session) = runtime.session().filter(|session| session.mirror.has_shadow_copies())
        && !is_running_on(sys::thread_id())
    {
        session.mirror.write_back().unwrap_or_else(|error| stop(&error));
    }
}

/// Inside a host function, opens a range as touching it would. A hold there would wait for itself.
pub fn borrow(session: &'static Session, start: HostAddr, len: Option<u64>) {
    let Some(found) = session.mirror.find(start) else { return };
    let span = len.map_or(found.span, |len| Span::at(start, len).clip(found.span));
    for page in (span.start.page().start.0..span.end.0).step_by(PAGE as usize) {
        // SAFETY: the page is part of a live allocation, which the caller is about to use.
        unsafe { (page as *const u8).read_volatile() };
    }
}
