//! Live and peak memory by kind, by device, by calling library and by the place in the program.
//!
//! Each has a peak of its own, because peaks do not add up.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use utpx_common::api::Memory;

use super::memory::Request;
use super::{Stack, seconds};
use crate::recorded::MemoryName;
use crate::text::Raw;

/// Past this many, a new site loses its stack and its device.
const MAX_SITES: usize = 1 << 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Usage {
    pub allocations: u64,
    pub live_allocations: u64,
    pub live_bytes: u64,
    pub peak_bytes: u64,
}

impl Usage {
    pub(super) fn add(&mut self, bytes: u64) {
        self.allocations += 1;
        self.live_allocations += 1;
        self.live_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
    }

    pub(super) fn remove(&mut self, bytes: u64) {
        self.live_allocations -= 1;
        self.live_bytes -= bytes;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct MemoryUse {
    pub device: Usage,
    pub managed: Usage,
    pub pinned: Usage,
}

impl MemoryUse {
    fn of(&mut self, memory: Memory) -> &mut Usage {
        match memory {
            Memory::Device => &mut self.device,
            Memory::Managed => &mut self.managed,
            Memory::Pinned => &mut self.pinned,
        }
    }

    pub fn rows(&self) -> [(Memory, Usage); 3] {
        use Memory::*;
        [(Device, self.device), (Managed, self.managed), (Pinned, self.pinned)]
    }
}

pub fn memory_name(memory: Memory) -> &'static str {
    match memory {
        Memory::Device => "device",
        Memory::Managed => "managed",
        Memory::Pinned => "pinned",
    }
}

/// Whose an allocation is. A part that is `None` is not known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Origin {
    #[serde(with = "MemoryName")]
    pub memory: Memory,
    /// As the process numbers them.
    pub device: Option<u32>,
    pub library: Option<Raw>,
}

#[derive(Debug, Serialize)]
pub struct DeviceMemory {
    pub device: Option<u32>,
    pub memory: MemoryUse,
}

#[derive(Debug, Serialize)]
pub struct LibraryMemory {
    pub library: Option<Raw>,
    pub memory: MemoryUse,
}

/// The allocations of one kind that one stack made on one device.
#[derive(Clone, Debug, Serialize)]
pub struct Site {
    #[serde(flatten)]
    pub origin: Origin,
    #[serde(flatten)]
    pub usage: Usage,
    pub stack: Stack,
    /// Allocations that took the place of one that was freed. A pool's are cheap, and not counted.
    #[serde(skip)]
    pub repeats: u64,
    /// In its allocations and their frees.
    #[serde(skip)]
    pub seconds: f64,
    /// How often it reached a new peak, and when it last did.
    #[serde(skip)]
    pub peaks: (u64, u64),
    #[serde(skip)]
    spare: u64,
}

#[derive(Default)]
pub struct Sites {
    all: Vec<Site>,
    index: HashMap<(Memory, Option<u32>, Option<u32>), usize>,
    total: MemoryUse,
    most_live_allocations: u64,
    by_device: BTreeMap<Option<u32>, MemoryUse>,
    by_library: BTreeMap<Option<Raw>, MemoryUse>,
}

impl Sites {
    /// Returns the allocation's site.
    pub fn add(&mut self, request: &Request) -> usize {
        let Request { memory, bytes, time, .. } = *request;
        let (mut device, mut stack) = (request.place.device, request.stack);
        let key = |device, stack: Option<(u32, _)>| (memory, device, stack.map(|it| it.0));
        if self.all.len() >= MAX_SITES && !self.index.contains_key(&key(device, stack)) {
            (device, stack) = (None, None);
        }
        let index = *self.index.entry(key(device, stack)).or_insert_with(|| {
            let stack = stack.map(|(_, stack)| stack.clone()).unwrap_or_default();
            let origin = Origin { memory, device, library: stack.library() };
            let (usage, peaks) = Default::default();
            self.all.push(Site { origin, usage, stack, repeats: 0, seconds: 0.0, peaks, spare: 0 });
            self.all.len() - 1
        });

        let site = &mut self.all[index];
        site.seconds += seconds(request.nanoseconds);
        if site.spare != 0 && !request.pooled {
            (site.spare, site.repeats) = (site.spare - 1, site.repeats + 1);
        }
        if site.usage.live_bytes + bytes > site.usage.peak_bytes {
            site.peaks = (site.peaks.0 + 1, time);
        }
        self.each_usage(index, |usage| usage.add(bytes));
        let live = self.total.rows().iter().map(|(_, usage)| usage.live_allocations).sum();
        self.most_live_allocations = self.most_live_allocations.max(live);
        index
    }

    pub fn remove(&mut self, site: usize, bytes: u64) {
        self.each_usage(site, |usage| usage.remove(bytes));
    }

    /// The program freed one of the site's allocations itself.
    pub fn note_free(&mut self, site: usize, nanoseconds: u64) {
        self.all[site].spare += 1;
        self.all[site].seconds += seconds(nanoseconds);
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
        self.total.rows().iter().map(|(_, usage)| usage.live_bytes).sum()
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
