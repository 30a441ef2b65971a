//! The live allocations, and live and peak bytes by kind.
//!
//! A call is reported when it returns, so one thread's allocation can be reported before the free,
//! in another thread, that made its address available. Times tell the two apart.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use utpx_common::api::Memory;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Usage {
    pub allocations: u64,
    pub live_bytes: u64,
    pub peak_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct MemoryUse {
    pub device: Usage,
    pub managed: Usage,
    pub pinned: Usage,
}

impl MemoryUse {
    pub fn of(&mut self, memory: Memory) -> &mut Usage {
        match memory {
            Memory::Device => &mut self.device,
            Memory::Managed => &mut self.managed,
            Memory::Pinned => &mut self.pinned,
        }
    }
}

pub struct Allocation {
    pub memory: Memory,
    pub bytes: u64,
    pub outlives_context: bool,
    pub time: u64,
}

/// No two of the live ones overlap.
#[derive(Default)]
pub struct Allocations {
    live: BTreeMap<u64, Allocation>,
    usage: MemoryUse,
    /// Addresses that were taken to end with a context.
    presumed_ended: HashSet<u64>,
    early_releases: u64,
}

impl Allocations {
    pub fn add(&mut self, address: u64, allocation: Allocation) {
        let Some(end) = address.checked_add(allocation.bytes).filter(|&end| end != address) else {
            return;
        };
        // Whatever was there has been freed, though that is not reported yet or never will be.
        let start = self.containing(address).map_or(address, |(start, _)| start);
        self.remove(start, end, |_| true);
        self.presumed_ended.remove(&address);

        let usage = self.usage.of(allocation.memory);
        usage.allocations += 1;
        usage.live_bytes += allocation.bytes;
        usage.peak_bytes = usage.peak_bytes.max(usage.live_bytes);
        self.live.insert(address, allocation);
    }

    pub fn free(&mut self, address: u64, bytes: u64, entered: u64) {
        self.early_releases += u64::from(self.presumed_ended.remove(&address));
        self.remove(address, address.saturating_add(bytes.max(1)), |live| live.time <= entered);
    }

    /// Calls do not name their context, so the process is taken to have only this one.
    pub fn end_context(&mut self, entered: u64) {
        let ended = self.remove(0, u64::MAX, |live| !live.outlives_context && live.time <= entered);
        self.presumed_ended.extend(ended);
    }

    pub fn clear(&mut self) {
        self.remove(0, u64::MAX, |_| true);
        self.presumed_ended.clear();
    }

    pub fn memory_at(&self, address: u64) -> Option<Memory> {
        self.containing(address).map(|(_, allocation)| allocation.memory)
    }

    pub fn usage(&self) -> MemoryUse {
        self.usage
    }

    pub fn early_releases(&self) -> u64 {
        self.early_releases
    }

    fn containing(&self, address: u64) -> Option<(u64, &Allocation)> {
        let (&start, allocation) = self.live.range(..=address).next_back()?;
        (address - start < allocation.bytes).then_some((start, allocation))
    }

    /// Removes the chosen allocations that start in `from..to`, and returns their addresses.
    fn remove(&mut self, from: u64, to: u64, chosen: impl Fn(&Allocation) -> bool) -> Vec<u64> {
        let mut addresses = Vec::new();
        for (address, allocation) in self.live.extract_if(from..to, |_, live| chosen(live)) {
            self.usage.of(allocation.memory).live_bytes -= allocation.bytes;
            addresses.push(address);
        }
        addresses
    }
}
