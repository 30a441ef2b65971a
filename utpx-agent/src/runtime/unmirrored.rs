//! The managed allocations that have no mirror.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{RwLock, RwLockReadGuard};

use utpx_mirror::addr::{HostAddr, Span};
use utpx_mirror::{MAX_RESCANNED, UnmirroredMemory};

use super::driver::Context;

/// What the program may ask about a managed allocation.
#[derive(Clone, Copy, Debug)]
pub struct Managed {
    pub span: Span,
    pub id: u64,
    pub context: Context,
    pub device: c_int,
    pub home: Home,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Mirror,
    /// Once a mirror, now pinned host memory.
    Demoted,
    Pinned,
    Device,
    /// The library's own managed memory.
    Native,
}

pub struct Unmirrored {
    allocations: RwLock<BTreeMap<HostAddr, Managed>>,
    /// Bounds on all that ever were, which spare most other addresses the lock.
    lowest: AtomicU64,
    highest: AtomicU64,
    count: AtomicU64,
}

impl Unmirrored {
    pub fn new() -> Unmirrored {
        Unmirrored {
            allocations: RwLock::default(),
            lowest: AtomicU64::new(u64::MAX),
            highest: AtomicU64::new(0),
            count: AtomicU64::new(0),
        }
    }

    pub fn insert(&self, span: Span, context: Context, device: c_int, home: Home) {
        // Clear of the mirror's ids, which are small.
        let id = 1 << 61 | self.count.fetch_add(1, Ordering::Relaxed);
        self.lowest.fetch_min(span.start.0, Ordering::AcqRel);
        self.highest.fetch_max(span.end.0, Ordering::AcqRel);
        self.change(|all| all.insert(span.start, Managed { span, id, context, device, home }));
    }

    pub fn find(&self, addr: HostAddr) -> Option<Managed> {
        self.locate(addr).map(|(found, _)| found)
    }

    pub fn remove(&self, start: HostAddr) -> Option<Managed> {
        self.change(|all| all.remove(&start))
    }

    /// The library frees them with their context.
    pub fn forget(&self, context: Context) {
        self.change(|all| all.retain(|_, allocation| allocation.context != context));
    }

    fn locate(
        &self,
        addr: HostAddr,
    ) -> Option<(Managed, RwLockReadGuard<'_, BTreeMap<HostAddr, Managed>>)> {
        if !self.bounds().contains(addr) {
            return None;
        }
        let all = self.allocations.read().expect("a panic ends the process");
        let found = *all.range(..=addr).next_back()?.1;
        found.span.contains(addr).then_some((found, all))
    }

    fn change<T>(&self, change: impl FnOnce(&mut BTreeMap<HostAddr, Managed>) -> T) -> T {
        change(&mut self.allocations.write().expect("a panic ends the process"))
    }
}

impl UnmirroredMemory for Unmirrored {
    fn bounds(&self) -> Span {
        let [start, end] =
            [&self.lowest, &self.highest].map(|bound| HostAddr(bound.load(Ordering::Acquire)));
        if start < end { Span { start, end } } else { Span::EMPTY }
    }

    fn read(&self, addr: HostAddr) -> Option<(HostAddr, Vec<u64>)> {
        let (found, _lock) =
            self.locate(addr).filter(|(found, _)| found.span.len() <= MAX_RESCANNED)?;
        let mut words = vec![0u64; found.span.len() as usize / size_of::<u64>()];
        let (from, to) = (found.span.start.0 as *const u8, words.as_mut_ptr().cast());
        // SAFETY: the host can read any managed memory, and an allocation leaves this set, for
        // which it needs the lock, before it is freed.
        unsafe { ptr::copy_nonoverlapping(from, to, size_of_val(&words[..])) };
        Some((found.span.start, words))
    }
}
