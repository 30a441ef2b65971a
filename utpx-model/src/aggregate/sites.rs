//! Live and peak memory by kind, by device, by calling library and by allocation site.
//!
//! Each has a peak of its own, because peaks do not add up.

use std::collections::{BTreeMap, HashMap};

use utpx_common::api::Memory;

use super::contexts::DeviceContext;
use crate::recorded::Raw;
use crate::report::{DeviceMemory, LibraryMemory, MemoryUse, Origin, Site, Stack, Usage};
use crate::units::to_seconds;

/// Past this many, a new site loses its stack and its device.
const MAX_SITES: usize = 1 << 16;

/// An allocation that succeeded.
pub struct NewAllocation<'a> {
    pub memory: Memory,
    pub bytes: u64,
    pub pooled: bool,
    pub place: DeviceContext,
    pub stack: Option<(u32, &'a Stack)>,
    /// When the call returned, and how long it took.
    pub time: u64,
    pub nanoseconds: u64,
}

#[derive(Default)]
pub struct Sites {
    all: Vec<Site>,
    /// For each site, its frees that no later allocation has made up for.
    unreplaced_frees: Vec<u64>,
    index: HashMap<(Memory, Option<u32>, Option<u32>), usize>,
    total: MemoryUse,
    most_live_allocations: u64,
    by_device: BTreeMap<Option<u32>, MemoryUse>,
    by_library: BTreeMap<Option<Raw>, MemoryUse>,
}

impl Sites {
    /// Returns the allocation's site.
    pub fn add(&mut self, request: &NewAllocation) -> usize {
        let NewAllocation { memory, bytes, time, .. } = *request;
        let (mut device, mut stack) = (request.place.device, request.stack);
        let key = |device, stack: Option<(u32, _)>| (memory, device, stack.map(|it| it.0));
        if self.all.len() >= MAX_SITES && !self.index.contains_key(&key(device, stack)) {
            (device, stack) = (None, None);
        }
        let index = *self.index.entry(key(device, stack)).or_insert_with(|| {
            let stack = stack.map(|(_, stack)| stack.clone()).unwrap_or_default();
            let origin = Origin { memory, device, library: stack.library() };
            let (usage, repeats, seconds, peaks, last_peak_time) = Default::default();
            self.all.push(Site { origin, usage, stack, repeats, seconds, peaks, last_peak_time });
            self.unreplaced_frees.push(0);
            self.all.len() - 1
        });

        let site = &mut self.all[index];
        site.seconds += to_seconds(request.nanoseconds);
        if self.unreplaced_frees[index] != 0 && !request.pooled {
            self.unreplaced_frees[index] -= 1;
            site.repeats += 1;
        }
        if site.usage.live_bytes + bytes > site.usage.peak_bytes {
            (site.peaks, site.last_peak_time) = (site.peaks + 1, time);
        }
        self.each_usage(index, |usage| usage.add(bytes));
        let live = self.total.rows().iter().map(|(_, usage)| usage.live_allocations).sum();
        self.most_live_allocations = self.most_live_allocations.max(live);
        index
    }

    pub fn remove(&mut self, site: usize, bytes: u64) {
        self.each_usage(site, |usage| usage.remove(bytes));
    }

    /// The program explicitly freed one of the site's allocations.
    pub fn record_free(&mut self, site: usize, nanoseconds: u64) {
        self.unreplaced_frees[site] += 1;
        self.all[site].seconds += to_seconds(nanoseconds);
    }

    pub fn all(&self) -> &[Site] {
        &self.all
    }

    pub fn origin(&self, site: usize) -> &Origin {
        &self.all[site].origin
    }

    pub fn total(&self) -> MemoryUse {
        self.total
    }

    pub fn live_bytes(&self) -> u64 {
        self.total.live_bytes()
    }

    pub fn most_live_allocations(&self) -> u64 {
        self.most_live_allocations
    }

    pub fn by_device(&self) -> Vec<DeviceMemory> {
        self.by_device.iter().map(|(&device, &memory)| DeviceMemory { device, memory }).collect()
    }

    pub fn by_library(&self) -> Vec<LibraryMemory> {
        let row = |(library, &memory): (&Option<Raw>, _)| LibraryMemory {
            library: library.clone(),
            memory,
        };
        self.by_library.iter().map(row).collect()
    }

    fn each_usage(&mut self, site: usize, change: impl Fn(&mut Usage)) {
        let Site { origin: Origin { memory, device, library }, usage, .. } = &mut self.all[site];
        change(usage);
        change(self.total.of(*memory));
        change(self.by_device.entry(*device).or_default().of(*memory));
        change(self.by_library.entry(library.clone()).or_default().of(*memory));
    }
}
