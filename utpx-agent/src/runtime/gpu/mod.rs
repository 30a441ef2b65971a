//! The GPU that a mirror lives on. It serves one context at a time, its home.
//!
//! `device` is what the mirror asks of it, and `work` what the program's calls tell it.

mod device;
mod pending;
mod work;

use std::ffi::c_int;
use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use utpx_mirror::addr::HostAddr;

use self::pending::Pending;
use super::driver::{Context, Driver, Stream};
use super::ffi::Result;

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
    has_host_atomics: bool,
    /// For the mirror's own copies.
    stream: Stream,
    /// The pinned buffer for `queue_readback`, once there has been one.
    readback_buffer: Option<HostAddr>,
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
            let has_host_atomics = driver.has_host_atomics(device);
            Ok(Home {
                context,
                device,
                total_memory,
                has_host_atomics,
                stream,
                readback_buffer: None,
            })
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
            let _ = home.readback_buffer.map(|buffer| self.driver.free_pinned(buffer));
            mem::take(&mut *self.pending()).destroy(self.driver);
        }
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

    /// Without a home the mirror only cleans up, and there is nothing left to clean.
    fn at_home(&self, body: impl FnOnce(Home) -> Result<()>) -> Result<()> {
        let home = *self.lock();
        match home {
            Some(home) => self.driver.within(home.context, || body(home)),
            None => Ok(()),
        }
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
