//! The mirror's `Device`, on either vendor's library. It serves one context at a time, its home.

use std::ffi::c_int;
use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use super::driver::{Context, Driver, Stream};
use super::ffi::{NOT_SUPPORTED, Result, SUCCESS, check};
use super::pending::Pending;
use crate::addr::{AliasAddr, DeviceAddr, HostAddr, Span};
use crate::mirror::{Device, MAX_PEEK};

const NO_STREAM: u64 = u64::MAX;

pub struct Gpu {
    driver: &'static Driver,
    /// What to add, wrapping, to a host address for its device address, where the library lets
    /// the agent choose. It is zero under `same`.
    distance: u64,
    home: Mutex<Option<Home>>,
    /// Apart from `home`, since it stays locked during a wait for the program's work.
    pending: Mutex<Pending>,
    /// A stream that `pending` has work in and knows for the home's, or `NO_STREAM`. Whoever locks
    /// `pending` clears it, so launches into one stream take that lock only once.
    noted: AtomicU64,
    /// The home's context again, for launches to compare without a lock.
    context: AtomicU64,
    /// Whether the process may have begun a graph capture.
    captures: &'static AtomicBool,
    /// Whether the agent has seen a graph being built.
    builds_graphs: &'static AtomicBool,
    /// Whether it has described work to run later.
    describes_work: AtomicBool,
}

#[derive(Clone, Copy)]
struct Home {
    context: Context,
    device: c_int,
    total_memory: u64,
    /// For the mirror's own copies.
    stream: Stream,
    /// The pinned buffer for `peek`, once there has been one.
    peeked: Option<HostAddr>,
}

impl Gpu {
    pub fn new(
        driver: &'static Driver,
        distance: u64,
        captures: &'static AtomicBool,
        builds_graphs: &'static AtomicBool,
    ) -> Gpu {
        Gpu {
            driver,
            distance,
            home: Mutex::new(None),
            pending: Mutex::default(),
            noted: AtomicU64::new(NO_STREAM),
            describes_work: AtomicBool::new(false),
            context: AtomicU64::new(0),
            captures,
            builds_graphs,
        }
    }

    pub fn is_home(&self, context: Context) -> bool {
        context != Context::default() && context.0 == self.context.load(Ordering::Acquire)
    }

    /// Makes the current context the home. The mirror must hold nothing in the old one.
    pub fn move_home(&self, context: Context) -> Result<()> {
        let driver = self.driver;
        let new = driver.within(context, || {
            let (device, (_, total_memory)) = (driver.current_device()?, driver.memory()?);
            let stream = driver.create_stream()?;
            Ok(Home { context, device, total_memory, stream, peeked: None })
        })?;
        let old = self.lock().replace(new);
        self.context.store(context.0, Ordering::Release);
        self.destroy(old);
        Ok(())
    }

    /// Gives up the home while its context is still there. The mirror must hold nothing in it.
    pub fn leave_home(&self) {
        self.context.store(0, Ordering::Release);
        let old = self.lock().take();
        self.destroy(old);
    }

    fn destroy(&self, home: Option<Home>) {
        if let Some(home) = home {
            self.driver.destroy_stream(home.stream);
            let _ = home.peeked.map(|buffer| self.driver.free_pinned(buffer));
            mem::take(&mut *self.pending()).destroy(self.driver);
        }
    }

    fn give_back(&self, at: DeviceAddr, len: u64, retire: bool) -> Result<()> {
        let release = || self.driver.dialect.release(at, len, retire);
        // Without a home, these are pages that have outlived it.
        self.describe().map_or_else(release, |(context, ..)| self.driver.within(context, release))
    }

    /// The home context is gone, and its streams, events and registrations with it.
    pub fn forget_home(&self) {
        self.context.store(0, Ordering::Release);
        *self.lock() = None;
        *self.pending() = Pending::default();
    }

    /// The home's context, device number and bytes of memory.
    pub fn describe(&self) -> Option<(Context, c_int, u64)> {
        self.lock().as_ref().map(|home| (home.context, home.device, home.total_memory))
    }

    /// Whether `stream`, used from the home context, belongs to it. Each is asked about once.
    pub fn owns(&self, stream: Stream) -> bool {
        if stream.0 <= Stream::PER_THREAD.0
            || self.is_noted(stream)
            || self.pending().own_streams.contains(&stream)
        {
            return true;
        }
        // Nothing runs in a stream that is capturing or invalid, and asking could do harm.
        if self.driver.is_capturing(stream) {
            return true;
        }
        let owned =
            self.driver.dialect.context_of(stream).is_none_or(|context| self.is_home(context));
        self.pending().own_streams.extend(owned.then_some(stream));
        owned
    }

    /// Notes that the calling thread, in the home context, has queued work in `stream`.
    pub fn queued(&self, stream: Stream) -> Result<()> {
        // A capture that begins after this look finds the stream, with the work already in it.
        if self.is_noted(stream) && !self.captures.load(Ordering::SeqCst) {
            return Ok(());
        }
        let mut pending = self.pending();
        // Read under the lock, so that `before_capture` sees every stream noted before it.
        let captures = self.captures.load(Ordering::SeqCst);
        if captures && self.driver.is_capturing(stream) {
            self.builds_graphs.store(true, Ordering::Relaxed);
            return Ok(());
        }
        if captures || stream == Stream::PER_THREAD {
            return self.at_home(|_| pending.mark(self.driver, stream));
        }
        pending.add(stream);
        self.noted.store(stream.0, Ordering::SeqCst);
        Ok(())
    }

    fn is_noted(&self, stream: Stream) -> bool {
        self.noted.load(Ordering::SeqCst) == stream.0
    }

    /// The one stream that holds all admitted work, if there is one. Where there may be graphs, a
    /// capture may be under way in it, or a host function.
    pub fn only_stream(&self) -> Option<Stream> {
        let has_graphs = self.captures.load(Ordering::SeqCst) || (&self).may_keep_addresses();
        self.pending().only_stream().filter(|_| !has_graphs)
    }

    fn peek_buffer(&self, home: Home) -> Result<HostAddr> {
        let buffer = home.peeked.map_or_else(|| self.driver.allocate_pinned(MAX_PEEK), Ok)?;
        if let Some(home) = self.lock().as_mut() {
            home.peeked = Some(buffer);
        }
        Ok(buffer)
    }

    pub fn before_capture(&self) -> Result<()> {
        self.at_home(|_| {
            if self.driver.constants().capture_spoils_events {
                self.pending().wait(self.driver)
            } else {
                self.pending().mark_all(self.driver)
            }
        })
    }

    pub fn before_destroy(&self, stream: Stream) -> Result<()> {
        self.at_home(|_| self.pending().detach(self.driver, stream))
    }

    /// Without a home the mirror only cleans up, and there is nothing left to clean.
    fn at_home(&self, body: impl FnOnce(Home) -> Result<()>) -> Result<()> {
        let home = *self.lock();
        match home {
            Some(home) => self.driver.within(home.context, || body(home)),
            None => Ok(()),
        }
    }

    pub fn note_kept_addresses(&self) {
        self.describes_work.store(true, Ordering::Relaxed);
    }

    fn unregistering(&self) -> Result<()> {
        check(
            "unregistering host memory",
            if self.driver.dialect.can_unregister() { SUCCESS } else { NOT_SUPPORTED },
        )
    }

    fn pending(&self) -> MutexGuard<'_, Pending> {
        let pending = self.pending.lock().expect("a panic ends the process");
        self.noted.store(NO_STREAM, Ordering::SeqCst);
        pending
    }

    fn lock(&self) -> MutexGuard<'_, Option<Home>> {
        self.home.lock().expect("a panic ends the process")
    }
}

impl Device for &Gpu {
    fn keeps_low_bits(&self) -> bool {
        self.driver.constants().reserves_addresses
    }

    fn allocate(&self, span: Span) -> Result<DeviceAddr> {
        let (mut at, len) = (DeviceAddr(span.start.0.wrapping_add(self.distance)), span.len());
        let driver = self.driver;
        self.at_home(|home| {
            at = driver.dialect.allocate(at, len, home.device)?;
            // After a failed wait the pages stay, since the memset may yet reach them.
            (driver.queue_zero(at, len, home.stream))
                .inspect_err(|_| _ = driver.dialect.release(at, len, false))
                .and_then(|()| driver.wait_for_stream(home.stream))
        })?;
        Ok(at)
    }

    fn release(&self, at: DeviceAddr, len: u64) -> Result<()> {
        self.give_back(at, len, false)
    }

    fn retire(&self, at: DeviceAddr, len: u64) -> Result<()> {
        self.give_back(at, len, true)
    }

    fn zero(&self, at: DeviceAddr, len: u64) -> Result<()> {
        self.at_home(|home| self.driver.queue_zero(at, len, home.stream))
    }

    fn upload(&self, to: DeviceAddr, from: AliasAddr, len: u64) -> Result<()> {
        self.at_home(|home| self.driver.dialect.queue_copy(to.0, from.0, len, home.stream))
    }

    fn download(&self, to: AliasAddr, from: DeviceAddr, len: u64) -> Result<()> {
        self.at_home(|home| self.driver.dialect.queue_copy(to.0, from.0, len, home.stream))
    }

    fn finish(&self) -> Result<()> {
        self.at_home(|home| self.driver.wait_for_stream(home.stream))
    }

    fn peek(&self, ranges: &[(DeviceAddr, u64)]) -> bool {
        assert!(ranges.iter().map(|(_, len)| len).sum::<u64>() <= MAX_PEEK);
        let mut queued = false;
        let result = self.at_home(|home| {
            let mut to = self.peek_buffer(home)?;
            // Locked throughout, so that the stream is neither destroyed nor put to capturing.
            let pending = self.pending();
            let stream = pending.only_stream().filter(|_| !self.captures.load(Ordering::SeqCst));
            let Some(stream) = stream else { return Ok(()) };
            for (from, len) in ranges {
                self.driver.dialect.queue_copy(to.0, from.0, *len, stream)?;
                to = to + *len;
            }
            queued = true;
            Ok(())
        });
        result.is_ok() && queued
    }

    fn collect(&self, to: AliasAddr, offset: u64, len: u64) {
        assert!(offset + len <= MAX_PEEK);
        let buffer = self.lock().and_then(|home| home.peeked).expect("a peek came first");
        self.driver.copy_pinned(to, buffer + offset, len);
    }

    fn wait_for_program(&self) -> Result<()> {
        self.at_home(|_| self.pending().wait(self.driver))
    }

    fn is_busy(&self) -> bool {
        let mut busy = false;
        let _ = self.at_home(|_| {
            busy = self.pending().is_busy(self.driver);
            Ok(())
        });
        busy
    }

    fn may_keep_addresses(&self) -> bool {
        let same = self.keeps_low_bits() && self.distance == 0;
        !same
            && ((self.captures.load(Ordering::Relaxed)
                && self.builds_graphs.load(Ordering::Relaxed))
                || self.describes_work.load(Ordering::Relaxed))
    }

    fn pin(&self, at: AliasAddr, len: u64) -> Result<()> {
        self.at_home(|_| self.unregistering().and_then(|()| self.driver.pin(at, len)))
    }

    fn unpin(&self, at: AliasAddr) -> Result<()> {
        self.at_home(|_| self.driver.unregister(at.0))
    }

    fn map_host(&self, span: Span) -> Result<()> {
        self.at_home(|_| self.driver.map_host(span))
    }

    fn unmap_host(&self, at: HostAddr) -> Result<()> {
        self.at_home(|_| self.unregistering().and_then(|()| self.driver.unregister(at.0)))
    }
}
