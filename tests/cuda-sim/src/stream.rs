//! Streams, and the order between them.
//!
//! The legacy stream waits for its context's blocking streams, and they wait for it. Per-thread
//! streams are blocking streams.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpu_sim::{Engine, Marker, Queue, Work, lock};

use crate::abi::Out;
use crate::capture;
use crate::context::Context;
use crate::error::{Error, Result, Status, require};
use crate::handles::{Handle, Handles};
use crate::process::machine;

const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

/// With more work than this queued in its stream, a call blocks.
const QUEUE_DEPTH: u64 = 1024;

/// A number for the calling thread that no other thread ever has.
pub fn thread_id() -> u64 {
    thread_local!(static ID: u64 = unique());
    ID.with(|id| *id)
}

fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Legacy,
    Blocking(u64),
    NonBlocking(u64),
}

/// A context's queues.
pub struct Streams {
    engine: Arc<Engine>,
    queues: BTreeMap<Key, Queue>,
    /// Streams that were destroyed, and whose work may still be running.
    destroyed: Vec<(Key, Marker)>,
}

impl Streams {
    pub fn new(engine: Arc<Engine>) -> Self {
        Self { engine, queues: BTreeMap::new(), destroyed: Vec::new() }
    }

    pub fn tails(&self) -> Vec<Marker> {
        self.unfinished(|_| true)
    }

    fn unfinished(&self, wanted: impl Fn(Key) -> bool) -> Vec<Marker> {
        let live = self.queues.iter().map(|(key, queue)| (*key, queue.tail()));
        live.chain(self.destroyed.iter().cloned())
            .filter(|(key, tail)| wanted(*key) && !tail.reached())
            .map(|(_, tail)| tail)
            .collect()
    }

    fn push(&mut self, key: Key, after: Option<Marker>, work: Option<Work>) -> Marker {
        let mut waits = self.unfinished(|other| {
            matches!(
                (key, other),
                (Key::Legacy, Key::Blocking(_)) | (Key::Blocking(_), Key::Legacy)
            )
        });
        waits.extend(after);
        let queue = self.queues.entry(key).or_insert_with(|| Queue::new(Arc::clone(&self.engine)));
        if waits.is_empty() && work.is_none() { queue.tail() } else { queue.push(waits, work) }
    }

    fn destroy(&mut self, key: Key) {
        self.destroyed.retain(|(_, tail)| !tail.reached());
        self.destroyed.extend(self.queues.remove(&key).map(|queue| (key, queue.tail())));
    }
}

#[derive(Clone)]
pub struct Stream {
    pub context: Arc<Context>,
    key: Key,
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.context, &other.context) && self.key == other.key
    }
}

static STREAMS: Handles<Stream> = Handles::new();

impl Stream {
    /// The stream that `handle` names in a function where null is the per-thread stream (`PT`), or
    /// the legacy one.
    pub fn get<const PT: bool>(handle: Handle) -> Result<Self> {
        machine()?;
        let key = match handle {
            0 if !PT => Key::Legacy,
            LEGACY => Key::Legacy,
            0 | PER_THREAD => Key::Blocking(thread_id()),
            _ => return STREAMS.get(handle).and_then(|s| s.context.check().map(|()| s)),
        };
        Ok(Self { context: Context::current()?, key })
    }

    pub fn is_legacy(&self) -> bool {
        self.key == Key::Legacy
    }

    pub fn is_blocking(&self) -> bool {
        matches!(self.key, Key::Blocking(_))
    }

    /// Queues `work`, or records it if the stream is capturing.
    pub fn submit(&self, work: Work) -> Status {
        match capture::of(self)? {
            Some(capture) => capture.record(work),
            None => {
                self.push(None, Some(work)).earlier(QUEUE_DEPTH).wait();
                Ok(())
            }
        }
    }

    /// Queues a wait and work ignoring capture, and returns the point after them.
    pub fn push(&self, after: Option<Marker>, work: Option<Work>) -> Marker {
        lock(&self.context.streams).push(self.key, after, work)
    }

    /// Waits for the stream's work.
    pub fn finish(&self) -> Status {
        self.pending()?.iter().for_each(Marker::wait);
        self.context.check()
    }

    fn pending(&self) -> Result<Vec<Marker>> {
        if let Some(capture) = capture::of(self)? {
            return Err(capture.invalidate(Error::STREAM_CAPTURE_UNSUPPORTED));
        }
        Ok(lock(&self.context.streams).unfinished(|other| {
            other == self.key || self.is_legacy() && matches!(other, Key::Blocking(_))
        }))
    }
}

pub fn forget_context(context: &Arc<Context>) {
    STREAMS.remove_all(|stream| Arc::ptr_eq(&stream.context, context));
}

pub extern "C" fn create(out: Out<Handle>, flags: u32) -> Status {
    let context = Context::current()?;
    out.check()?;
    require(flags <= 1)?;
    let key = if flags == 0 { Key::Blocking(unique()) } else { Key::NonBlocking(unique()) };
    out.set(STREAMS.insert(Stream { context, key }))
}

pub extern "C" fn create_with_priority(out: Out<Handle>, flags: u32, _priority: i32) -> Status {
    create(out, flags)
}

pub extern "C" fn destroy(handle: Handle) -> Status {
    machine()?;
    let stream = STREAMS.remove(handle)?;
    lock(&stream.context.streams).destroy(stream.key);
    Ok(())
}

pub extern "C" fn synchronize<const PT: bool>(handle: Handle) -> Status {
    let stream = Stream::get::<PT>(handle)?;
    capture::of(&stream)?;
    capture::forbid_unsafe_call()?;
    stream.finish()
}

pub extern "C" fn query<const PT: bool>(handle: Handle) -> Status {
    let stream = Stream::get::<PT>(handle)?;
    let idle = stream.pending()?.is_empty();
    capture::forbid_unsafe_call()?;
    if idle { stream.context.check() } else { Err(Error::NOT_READY) }
}

pub extern "C" fn get_context<const PT: bool>(handle: Handle, out: Out<Handle>) -> Status {
    out.set(Stream::get::<PT>(handle)?.context.owner.context)
}
