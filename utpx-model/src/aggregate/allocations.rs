//! The live allocations.
//!
//! A call is reported when it returns, so one thread's allocation can be reported before the free,
//! in another thread, that made its address available. Times tell the two apart.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use utpx_common::api::Memory;

use super::contexts::DeviceContext;
use super::growth::GrowthDetector;
use super::physical::Blocks;
use super::sites::{NewAllocation, Sites};
use crate::report::{Growth, LiveAllocation};
use crate::units::to_seconds;

/// Limits the tracer's memory for one process to about 200 MB.
const MAX_LIVE: usize = 1 << 21;

/// How many single allocations the totals list.
const LARGEST: usize = 100;

struct Allocation {
    bytes: u64,
    time: u64,
    site: usize,
    /// `None` if it outlives its context.
    place: Option<DeviceContext>,
}

/// No two live allocations overlap.
#[derive(Default)]
pub struct Allocations {
    live: BTreeMap<u64, Allocation>,
    blocks: Blocks,
    sites: Sites,
    growth: GrowthDetector,
    /// Addresses that were presumed destroyed with a context.
    presumed_ended: HashSet<u64>,
    /// Frees of an address in `presumed_ended`, which show that the presumption was wrong.
    early_releases: u64,
    /// Allocations that were not kept, because there were too many.
    untracked: u64,
    /// Frees of addresses that were not seen to be allocated.
    unmatched_frees: u64,
}

impl Allocations {
    pub fn add(&mut self, address: u64, request: &NewAllocation) {
        let NewAllocation { bytes, time, .. } = *request;
        if self.evict_overlapping(address, bytes, time).is_none() || !self.has_room() {
            return;
        }
        let site = self.sites.add(request);
        let place = Some(request.place).filter(|_| !request.pooled);
        self.live.insert(address, Allocation { bytes, time, site, place });
        self.growth.record(time, self.sites.live_bytes());
    }

    pub fn create(&mut self, handle: u64, request: &NewAllocation) {
        if self.has_room() {
            self.change_blocks(request.time, |it, sites| it.create(handle, request, sites));
        }
    }

    pub fn import(&mut self, handle: u64, time: u64) {
        if self.has_room() {
            self.change_blocks(time, |it, sites| it.import(handle, time, sites));
        }
    }

    pub fn retain(&mut self, handle: u64, address: u64, time: u64) {
        self.change_blocks(time, |it, sites| it.retain(handle, address, sites));
    }

    pub fn release(&mut self, handle: u64, entered: u64) {
        self.change_blocks(entered, |it, sites| it.release(handle, entered, sites));
    }

    /// Memory that was not seen to be created counts from its first mapping, up to that one's end.
    pub fn map(&mut self, address: u64, handle: u64, offset: u64, request: &NewAllocation) {
        let NewAllocation { bytes, time, .. } = *request;
        let Some(range) = self.evict_overlapping(address, bytes, time) else { return };
        if !self.blocks.knows(handle) {
            self.create(handle, &NewAllocation { bytes: bytes.saturating_add(offset), ..*request });
        }
        if self.has_room() {
            self.blocks.map(handle, range, time, &mut self.sites);
        }
    }

    /// The call began at `entered`, and took `nanoseconds`.
    pub fn free(&mut self, address: u64, bytes: u64, entered: u64, nanoseconds: u64) {
        self.early_releases += u64::from(self.presumed_ended.remove(&address));
        let range = address..address.saturating_add(bytes.max(1));
        let was_mapped =
            self.change_blocks(entered, |it, sites| it.unmap(range.clone(), entered, sites));
        match self.remove(range, entered, |live| live.time <= entered).first() {
            Some(&(_, site)) => self.sites.record_free(site, nanoseconds),
            None => self.unmatched_frees += u64::from(address != 0 && !was_mapped),
        }
    }

    /// Removes the allocations that `may_be` in the context that was destroyed.
    pub fn end_context(&mut self, entered: u64, may_be: impl Fn(DeviceContext) -> bool) {
        let is_its = |live: &Allocation| live.place.is_some_and(&may_be) && live.time <= entered;
        let ended = self.remove(0..u64::MAX, entered, is_its);
        if self.presumed_ended.len() < MAX_LIVE {
            self.presumed_ended.extend(ended.into_iter().map(|(address, _)| address));
        }
    }

    pub fn clear(&mut self) {
        self.remove(0..u64::MAX, 0, |_| true);
        self.blocks.clear(&mut self.sites);
        self.presumed_ended.clear();
        self.growth = GrowthDetector::default();
    }

    pub fn sites(&self) -> &Sites {
        &self.sites
    }

    pub fn early_releases(&self) -> u64 {
        self.early_releases
    }

    pub fn untracked(&self) -> u64 {
        self.untracked
    }

    /// The addresses of the allocation that contains this one.
    pub fn range_at(&self, address: u64) -> Option<Range<u64>> {
        self.containing(address).map(|(start, it)| start..start.saturating_add(it.bytes))
    }

    pub fn memory_at(&self, address: u64) -> Option<Memory> {
        let allocated = self.containing(address).map(|(_, it)| self.sites.origin(it.site).memory);
        allocated.or_else(|| self.blocks.memory_at(address, &self.sites))
    }

    pub fn largest(&self) -> Vec<LiveAllocation> {
        let live =
            self.live.iter().map(|(&at, it)| (Reverse(it.bytes), Some(at), it.time, it.site));
        let blocks =
            self.blocks.counted().map(|it| (Reverse(it.bytes), it.address, it.time, it.site));
        let mut all: Vec<_> = live.chain(blocks).collect();
        if all.len() > LARGEST {
            all.select_nth_unstable(LARGEST);
            all.truncate(LARGEST);
        }
        all.sort();
        let describe =
            |(Reverse(bytes), address, time, site): (_, Option<u64>, _, _)| LiveAllocation {
                address: address.map(|address| format!("{address:#x}")),
                bytes,
                allocated_at_seconds: to_seconds(time),
                origin: self.sites.origin(site).clone(),
            };
        all.into_iter().map(describe).collect()
    }

    /// After a late attach, a program that replaces its old buffers one by one would seem to grow.
    pub fn growth(&self, now: u64) -> Option<Growth> {
        let is_replacing = self.unmatched_frees * 2 > self.sites.most_live_allocations();
        self.growth.detect(now).filter(|_| !is_replacing)
    }

    fn has_room(&mut self) -> bool {
        let is_full = self.live.len() + self.blocks.entries() >= MAX_LIVE;
        self.untracked += u64::from(is_full);
        !is_full
    }

    /// A new allocation proves that whatever it overlaps has been freed, though that free is not
    /// reported yet, or never will be. Returns `None` if the range is empty or overflows.
    fn evict_overlapping(&mut self, address: u64, bytes: u64, time: u64) -> Option<Range<u64>> {
        let end = address.checked_add(bytes).filter(|&end| end != address)?;
        let start = self.containing(address).map_or(address, |(start, _)| start);
        self.remove(start..end, time, |_| true);
        self.change_blocks(time, |it, sites| it.evict_overlapping(address..end, sites));
        self.presumed_ended.remove(&address);
        Some(address..end)
    }

    fn change_blocks<T>(&mut self, time: u64, how: impl FnOnce(&mut Blocks, &mut Sites) -> T) -> T {
        let before = self.sites.live_bytes();
        let result = how(&mut self.blocks, &mut self.sites);
        if self.sites.live_bytes() != before {
            self.growth.record(time, self.sites.live_bytes());
        }
        result
    }

    fn containing(&self, address: u64) -> Option<(u64, &Allocation)> {
        let (&start, allocation) = self.live.range(..=address).next_back()?;
        (address - start < allocation.bytes).then_some((start, allocation))
    }

    /// Removes the chosen allocations that start in `range`, and returns their addresses and sites.
    fn remove(
        &mut self,
        range: Range<u64>,
        time: u64,
        chosen: impl Fn(&Allocation) -> bool,
    ) -> Vec<(u64, usize)> {
        let mut removed = Vec::new();
        for (address, allocation) in self.live.extract_if(range, |_, live| chosen(live)) {
            self.sites.remove(allocation.site, allocation.bytes);
            removed.push((address, allocation.site));
        }
        if !removed.is_empty() {
            self.growth.record(time, self.sites.live_bytes());
        }
        removed
    }
}
