//! Stream capture, and the calls that invalidate it.
//!
//! A capture records its work in the order of submission, which is one of the orders that its
//! dependencies allow.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use gpu_sim::{Work, lock};

use crate::abi::Out;
use crate::context::Context;
use crate::error::{Error, Result, Status, require};
use crate::graph;
use crate::handles::Handle;
use crate::process::machine;
use crate::stream::{Stream, thread_id};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

pub struct Capture {
    origin: Stream,
    mode: u32,
    thread: u64,
    /// `None` once the capture is invalid.
    nodes: Mutex<Option<Vec<Work>>>,
}

/// Each stream that is capturing, with the capture that it began or joined.
static CAPTURING: Mutex<Vec<(Stream, Arc<Capture>)>> = Mutex::new(Vec::new());

thread_local! {
    static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

impl Capture {
    pub fn record(&self, work: Work) -> Status {
        lock(&self.nodes).as_mut().ok_or(Error::STREAM_CAPTURE_INVALIDATED)?.push(work);
        Ok(())
    }

    /// Returns `cause`, as the error of the call that invalidated the capture.
    pub fn invalidate(&self, cause: Error) -> Error {
        *lock(&self.nodes) = None;
        cause
    }

    pub fn join(self: Arc<Self>, stream: Stream) {
        lock(&CAPTURING).push((stream, self));
    }

    pub fn is_under_way(self: &Arc<Self>) -> bool {
        !matching(|_, capture| std::ptr::eq(capture, &**self)).is_empty()
    }
}

fn matching(wanted: impl Fn(&Stream, &Capture) -> bool) -> Vec<Arc<Capture>> {
    let capturing = lock(&CAPTURING);
    let found = capturing.iter().filter(|(stream, capture)| wanted(stream, capture));
    found.map(|(_, capture)| Arc::clone(capture)).collect()
}

fn break_all(captures: Vec<Arc<Capture>>, cause: Error) -> Status {
    for capture in &captures {
        capture.invalidate(cause);
    }
    if captures.is_empty() { Ok(()) } else { Err(cause) }
}

/// The captures that using `stream` would implicitly depend on.
fn implicit_dependencies(stream: &Stream) -> Vec<Arc<Capture>> {
    matching(|other, _| {
        stream.is_legacy() && other.is_blocking() && Arc::ptr_eq(&other.context, &stream.context)
    })
}

/// The capture of a stream that is about to be used.
pub fn of(stream: &Stream) -> Result<Option<Arc<Capture>>> {
    break_all(implicit_dependencies(stream), Error::STREAM_CAPTURE_IMPLICIT)?;
    Ok(matching(|other, _| other == stream).pop())
}

/// For calls that wait for a whole context: they invalidate its captures, whatever the mode.
pub fn forbid_in(context: &Arc<Context>) -> Status {
    let captures = matching(|stream, _| Arc::ptr_eq(&stream.context, context));
    break_all(captures, Error::STREAM_CAPTURE_UNSUPPORTED)
}

/// For calls that allocate, free or wait: the thread's mode says which captures they invalidate.
pub fn forbid_unsafe_call() -> Status {
    let mode = THREAD_MODE.get();
    let captures = matching(|_, capture| match capture.thread == thread_id() {
        true => mode != RELAXED && capture.mode != RELAXED,
        false => mode == GLOBAL && capture.mode == GLOBAL,
    });
    break_all(captures, Error::STREAM_CAPTURE_UNSUPPORTED)
}

pub fn forget_context(context: &Arc<Context>) {
    lock(&CAPTURING).retain(|(stream, _)| !Arc::ptr_eq(&stream.context, context));
}

pub extern "C" fn begin<const PT: bool>(stream: Handle, mode: u32) -> Status {
    let stream = Stream::get::<PT>(stream)?;
    require(mode <= RELAXED)?;
    if stream.is_legacy() {
        return Err(Error::STREAM_CAPTURE_UNSUPPORTED);
    }
    if of(&stream)?.is_some() {
        return Err(Error::ILLEGAL_STATE);
    }
    let nodes = Mutex::new(Some(Vec::new()));
    Arc::new(Capture { origin: stream.clone(), mode, thread: thread_id(), nodes }).join(stream);
    Ok(())
}

pub extern "C" fn end<const PT: bool>(stream: Handle, out: Out<Handle>) -> Status {
    let stream = Stream::get::<PT>(stream)?;
    let capture = of(&stream)?.ok_or(Error::ILLEGAL_STATE)?;
    if capture.origin != stream {
        return Err(capture.invalidate(Error::STREAM_CAPTURE_UNMATCHED));
    }
    lock(&CAPTURING).retain(|(_, other)| !Arc::ptr_eq(other, &capture));
    let graph = lock(&capture.nodes).take().map(graph::create);
    out.set(graph.unwrap_or(0))?;
    graph.map(drop).ok_or(Error::STREAM_CAPTURE_INVALIDATED)
}

/// Stores 0 for none, 1 for active or 2 for invalidated. The query invalidates nothing.
pub extern "C" fn status<const PT: bool>(stream: Handle, out: Out<u32>) -> Status {
    let stream = Stream::get::<PT>(stream)?;
    if !implicit_dependencies(&stream).is_empty() {
        return Err(Error::STREAM_CAPTURE_IMPLICIT);
    }
    let capture = matching(|other, _| *other == stream).pop();
    out.set(capture.map_or(0, |capture| if lock(&capture.nodes).is_some() { 1 } else { 2 }))
}

pub extern "C" fn exchange_mode(mode: Out<u32>) -> Status {
    machine()?;
    let new = mode.input().get()?;
    require(new <= RELAXED)?;
    mode.set(THREAD_MODE.replace(new))
}
