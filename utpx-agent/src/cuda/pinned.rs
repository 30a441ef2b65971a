//! Managed allocations that were placed in pinned host memory: all of them under `HOST`, and the
//! fallback's.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::driver::Context;
use crate::addr::{HostAddr, Span};

/// What the program may ask about a managed allocation that the agent made.
#[derive(Clone, Copy, Debug)]
pub struct Managed {
    pub span: Span,
    pub id: u64,
    pub context: Context,
    pub device: c_int,
}

#[derive(Default)]
pub struct PinnedSet {
    allocations: RwLock<BTreeMap<HostAddr, Managed>>,
    /// Spares programs that have none a lock in each free and query.
    used: AtomicBool,
    count: AtomicU64,
}

impl PinnedSet {
    pub fn insert(&self, span: Span, context: Context, device: c_int) {
        // The mirror's ids count up from zero.
        let id = 1 << 61 | self.count.fetch_add(1, Ordering::Relaxed);
        self.used.store(true, Ordering::Release);
        self.change(|all| all.insert(span.start, Managed { span, id, context, device }));
    }

    pub fn is_used(&self) -> bool {
        self.used.load(Ordering::Acquire)
    }

    pub fn find(&self, addr: HostAddr) -> Option<Managed> {
        if !self.is_used() {
            return None;
        }
        let all = self.allocations.read().expect("a panic ends the process");
        all.range(..=addr).next_back().map(|(_, it)| *it).filter(|it| it.span.contains(addr))
    }

    pub fn remove(&self, start: HostAddr) -> Option<Managed> {
        self.change(|all| all.remove(&start))
    }

    /// The driver has freed them, with their context.
    pub fn forget(&self, context: Context) {
        self.change(|all| all.retain(|_, allocation| allocation.context != context));
    }

    fn change<T>(&self, change: impl FnOnce(&mut BTreeMap<HostAddr, Managed>) -> T) -> T {
        change(&mut self.allocations.write().expect("a panic ends the process"))
    }
}
