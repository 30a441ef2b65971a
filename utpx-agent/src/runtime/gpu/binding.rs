//! The one context in which the mirror has its device pages, and the agent's own resources there.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use utpx_mirror::MAX_READBACK;
use utpx_mirror::addr::HostAddr;

use crate::runtime::driver::{Context, Driver, Stream};
use crate::runtime::ffi::Result;

pub struct Binding {
    driver: &'static Driver,
    bound: Mutex<Option<BoundContext>>,
    /// The bound context's handle or 0, for launches to compare without a lock.
    handle: AtomicU64,
}

#[derive(Clone, Copy)]
pub struct BoundContext {
    pub context: Context,
    pub device: c_int,
    pub total_memory: u64,
    pub has_host_atomics: bool,
    /// For the mirror's own copies.
    pub stream: Stream,
    /// The pinned buffer for speculative readback, once there has been any.
    pub readback_buffer: Option<HostAddr>,
}

impl Binding {
    pub fn new(driver: &'static Driver) -> Binding {
        Binding { driver, bound: Mutex::new(None), handle: AtomicU64::new(0) }
    }

    pub fn is_to(&self, context: Context) -> bool {
        context != Context::default() && context.0 == self.handle.load(Ordering::Acquire)
    }

    pub fn get(&self) -> Option<BoundContext> {
        *self.lock()
    }

    /// Returns what was bound before.
    pub fn bind(&self, context: Context) -> Result<Option<BoundContext>> {
        let driver = self.driver;
        let new = driver.within(context, || {
            let (device, (_, total_memory)) = (driver.current_device()?, driver.memory()?);
            Ok(BoundContext {
                context,
                device,
                total_memory,
                stream: driver.create_stream()?,
                has_host_atomics: driver.has_host_atomics(device),
                readback_buffer: None,
            })
        })?;
        let old = self.lock().replace(new);
        self.handle.store(context.0, Ordering::Release);
        Ok(old)
    }

    pub fn take(&self) -> Option<BoundContext> {
        self.handle.store(0, Ordering::Release);
        self.lock().take()
    }

    /// Runs `body` in the bound context. Without one it does nothing: the mirror is then only
    /// cleaning up, and the context has taken its resources with it.
    pub fn run(&self, body: impl FnOnce(BoundContext) -> Result<()>) -> Result<()> {
        self.get().map_or(Ok(()), |bound| self.driver.within(bound.context, || body(bound)))
    }

    /// Allocates the buffer of `MAX_READBACK` bytes on first use. Call it inside `run`.
    pub fn readback_buffer(&self, bound: BoundContext) -> Result<HostAddr> {
        let allocate = || self.driver.allocate_pinned(MAX_READBACK);
        let buffer = bound.readback_buffer.map_or_else(allocate, Ok)?;
        if let Some(bound) = self.lock().as_mut() {
            bound.readback_buffer = Some(buffer);
        }
        Ok(buffer)
    }

    fn lock(&self) -> MutexGuard<'_, Option<BoundContext>> {
        self.bound.lock().expect("a panic ends the process")
    }
}
