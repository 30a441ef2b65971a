//! One GPU's physical memory: limited, poisoned, and at no address that the program knows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::MemoryError;
use crate::bytes::{CpuAddress, Pages};

/// Test programs tell the simulator from a real GPU by this.
pub const DEVICE_NAME: &str = "Simulated GPU";

/// Every byte of new device memory.
const POISON: u8 = 0xa5;

#[derive(Debug)]
pub struct Device {
    index: usize,
    free: Arc<AtomicU64>,
}

impl Device {
    pub(crate) fn new(index: usize, bytes: u64) -> Self {
        Self { index, free: Arc::new(AtomicU64::new(bytes)) }
    }

    pub fn free_bytes(&self) -> u64 {
        self.free.load(Relaxed)
    }

    pub fn allocate(&self, len: u64) -> Result<Arc<DeviceMemory>, MemoryError> {
        self.allocate_with(len, false)
    }

    /// Memory that `is_visible` has shared pages, so that the CPU can map them too.
    pub fn allocate_with(
        &self,
        len: u64,
        is_visible: bool,
    ) -> Result<Arc<DeviceMemory>, MemoryError> {
        let pages = if is_visible { Pages::shared(len) } else { Pages::new(len) };
        let pages = pages.ok_or(MemoryError::Exhausted)?;
        self.free
            .fetch_update(Relaxed, Relaxed, |free| free.checked_sub(len))
            .map_err(|_| MemoryError::Exhausted)?;
        pages.start().fill(&[POISON], len);
        Ok(Arc::new(DeviceMemory { pages, device: self.index, free: Arc::clone(&self.free) }))
    }
}

/// Freed when its last handle or mapping is dropped.
#[derive(Debug)]
pub struct DeviceMemory {
    pages: Pages,
    pub(crate) device: usize,
    free: Arc<AtomicU64>,
}

impl DeviceMemory {
    pub(crate) fn bytes(&self) -> CpuAddress {
        self.pages.start()
    }

    pub(crate) fn len(&self) -> u64 {
        self.pages.len()
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.free.fetch_add(self.len(), Relaxed);
    }
}
