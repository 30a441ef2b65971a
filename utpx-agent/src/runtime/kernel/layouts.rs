//! A cache of kernels' parameter layouts.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};

use crate::boundary;
use crate::runtime::driver::{Driver, Kernel};

/// Where each parameter is in the packed arguments.
pub type Layout = Arc<[Range<usize>]>;

/// The low bits of an entry of `counts`, which hold the count. The handle is above them.
const COUNT_BITS: u32 = 16;

#[derive(Default)]
pub struct LayoutCache {
    all: RwLock<BTreeMap<u64, Result<Layout, Arc<str>>>>,
    /// A direct-mapped cache of the number of parameters, which is read without a lock.
    counts: [[AtomicU64; 32]; 8],
}

impl LayoutCache {
    /// The error says why the layout is unknown.
    #[inline(never)]
    pub fn get(&self, driver: &Driver, kernel: Kernel) -> Result<Layout, Arc<str>> {
        if let Some(layout) = self.all.read().expect("a panic ends the process").get(&kernel.0) {
            return layout.clone();
        }
        boundary::defer_cancellation();
        let layout = driver.backend().parameters(kernel).map(Layout::from).map_err(Arc::from);
        self.all.write().expect("a panic ends the process").insert(kernel.0, layout.clone());
        layout
    }

    #[inline]
    pub fn count(&self, driver: &Driver, kernel: Kernel) -> Option<usize> {
        let hash = kernel.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
        let slot = &self.counts.as_flattened()[hash as usize];
        let entry = slot.load(Ordering::Acquire);
        if entry >> COUNT_BITS == kernel.0 {
            return Some(usize::from(entry as u16));
        }
        let count = u16::try_from(self.get(driver, kernel).ok()?.len()).ok()?;
        if kernel.0.leading_zeros() >= COUNT_BITS {
            slot.store(kernel.0 << COUNT_BITS | u64::from(count), Ordering::Release);
        }
        Some(count.into())
    }

    /// Must come before any call after which a kernel's handle can be reused.
    pub fn clear(&self) {
        self.all.write().expect("a panic ends the process").clear();
        self.counts.as_flattened().iter().for_each(|slot| slot.store(0, Ordering::Release));
    }
}
