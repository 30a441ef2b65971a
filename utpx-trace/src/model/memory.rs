//! The live allocations.
//!
//! A call is reported when it returns, so one thread's allocation can be reported before the free,
//! in another thread, that made its address available. Times tell the two apart.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use serde::Serialize;
use utpx_common::api::Memory;

use super::devices::Place;
use super::growth::{Growth, Tracker};
use super::sites::{Origin, Sites};
use super::{Stack, seconds};

/// What one process may take of the tracer's memory: about 200 MB.
const MAX_LIVE: usize = 1 << 21;

/// How many single allocations the totals list.
const LARGEST: usize = 100;

pub struct Request<'a> {
    pub memory: Memory,
    pub address: u64,
    pub bytes: u64,
    pub pooled: bool,
    pub place: Place,
    pub stack: Option<(u32, &'a Stack)>,
    /// When the call returned, and how long it took.
    pub time: u64,
    pub nanoseconds: u64,
}

struct Allocation {
    bytes: u64,
    time: u64,
    site: usize,
    /// `None` if it outlives its context.
    place: Option<Place>,
}

/// One live allocation.
#[derive(Debug, Serialize)]
pub struct Live {
    pub address: String,
    pub bytes: u64,
    /// From the start of the trace.
    pub allocated_at_seconds: f64,
    #[serde(flatten)]
    pub origin: Origin,
}

/// No two of the live ones overlap.
#[derive(Default)]
pub struct Allocations {
    live: BTreeMap<u64, Allocation>,
    pub sites: Sites,
    growth: Tracker,
    /// Addresses that were taken to end with a context.
    presumed_ended: HashSet<u64>,
    pub early_releases: u64,
    /// Allocations that were not kept, because there were too many.
    pub untracked: u64,
    /// Frees of what was not seen to be allocated.
    unmatched_frees: u64,
}

impl Allocations {
    pub fn add(&mut self, request: &Request) {
        let Request { address, bytes, time, .. } = *request;
        let Some(end) = address.checked_add(bytes).filter(|&end| end != address) else { return };
        // Whatever was there has been freed, though that is not reported yet or never will be.
        let start = self.containing(address).map_or(address, |(start, _)| start);
        self.remove(start..end, time, |_| true);
        self.presumed_ended.remove(&address);
        if self.live.len() == MAX_LIVE {
            self.untracked += 1;
            return;
        }
        let site = self.sites.add(request);
        let place = Some(request.place).filter(|_| !request.pooled);
        self.live.insert(address, Allocation { bytes, time, site, place });
        self.growth.note(time, self.sites.live_bytes());
    }

    /// The call began at `entered`, and took `nanoseconds`.
    pub fn free(&mut self, address: u64, bytes: u64, entered: u64, nanoseconds: u64) {
        self.early_releases += u64::from(self.presumed_ended.remove(&address));
        let range = address..address.saturating_add(bytes.max(1));
        match self.remove(range, entered, |live| live.time <= entered).first() {
            Some(&(_, site)) => self.sites.note_free(site, nanoseconds),
            None => self.unmatched_frees += u64::from(address != 0),
        }
    }

    /// Ends the allocations whose place `may_be` the context's.
    pub fn end_context(&mut self, entered: u64, may_be: impl Fn(Place) -> bool) {
        let is_its = |live: &Allocation| live.place.is_some_and(&may_be) && live.time <= entered;
        let ended = self.remove(0..u64::MAX, entered, is_its);
        if self.presumed_ended.len() < MAX_LIVE {
            self.presumed_ended.extend(ended.into_iter().map(|(address, _)| address));
        }
    }

    pub fn clear(&mut self) {
        self.remove(0..u64::MAX, 0, |_| true);
        self.presumed_ended.clear();
        self.growth = Tracker::default();
    }

    pub fn memory_at(&self, address: u64) -> Option<Memory> {
        self.containing(address).map(|(_, allocation)| self.sites.origin(allocation.site).memory)
    }

    pub fn largest(&self) -> Vec<Live> {
        let mut all: Vec<_> = self.live.iter().collect();
        let order = |(address, live): &(&u64, &Allocation)| (Reverse(live.bytes), **address);
        if all.len() > LARGEST {
            all.select_nth_unstable_by_key(LARGEST, order);
            all.truncate(LARGEST);
        }
        all.sort_by_key(order);
        let describe = |(address, live): (&u64, &Allocation)| Live {
            address: format!("{address:#x}"),
            bytes: live.bytes,
            allocated_at_seconds: seconds(live.time),
            origin: self.sites.origin(live.site).clone(),
        };
        all.into_iter().map(describe).collect()
    }

    /// After a late attach, a program that replaces its old buffers one by one would seem to grow.
    pub fn growth(&self, now: u64) -> Option<Growth> {
        let is_replacing = self.unmatched_frees * 2 > self.sites.most_live_allocations();
        self.growth.judge(now).filter(|_| !is_replacing)
    }

    fn containing(&self, address: u64) -> Option<(u64, &Allocation)> {
        let (&start, allocation) = self.live.range(..=address).next_back()?;
        (address - start < allocation.bytes).then_some((start, allocation))
    }

    /// Removes the chosen allocations that start in `range`, and returns their addresses and sites.
    fn remove(
        &mut self,
        range: std::ops::Range<u64>,
        time: u64,
        chosen: impl Fn(&Allocation) -> bool,
    ) -> Vec<(u64, usize)> {
        let mut removed = Vec::new();
        for (address, allocation) in self.live.extract_if(range, |_, live| chosen(live)) {
            self.sites.remove(allocation.site, allocation.bytes);
            removed.push((address, allocation.site));
        }
        if !removed.is_empty() {
            self.growth.note(time, self.sites.live_bytes());
        }
        removed
    }
}
