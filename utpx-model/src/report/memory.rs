//! A process's memory: live and peak bytes, allocation sites, growth and failed allocations.

use serde::Serialize;
use utpx_common::api::Memory;

use super::Stack;
use crate::recorded::{Function, MemoryName, Raw};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Usage {
    pub allocations: u64,
    pub live_allocations: u64,
    pub live_bytes: u64,
    pub peak_bytes: u64,
}

impl Usage {
    pub(crate) fn add(&mut self, bytes: u64) {
        self.allocations += 1;
        self.live_allocations += 1;
        self.live_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
    }

    /// The peak may be too high if neither is zero.
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            allocations: self.allocations + other.allocations,
            live_allocations: self.live_allocations + other.live_allocations,
            live_bytes: self.live_bytes.saturating_add(other.live_bytes),
            peak_bytes: self.peak_bytes.saturating_add(other.peak_bytes),
        }
    }

    pub(crate) fn remove(&mut self, bytes: u64) {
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
    pub(crate) fn of(&mut self, memory: Memory) -> &mut Usage {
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

    pub fn live_bytes(&self) -> u64 {
        self.rows().iter().map(|(_, usage)| usage.live_bytes).sum()
    }
}

pub fn memory_name(memory: Memory) -> &'static str {
    match memory {
        Memory::Device => "device",
        Memory::Managed => "managed",
        Memory::Pinned => "pinned",
    }
}

/// Where an allocation came from. A part that is `None` is not known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Origin {
    #[serde(with = "MemoryName")]
    pub memory: Memory,
    /// The process's own device number.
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
    /// Allocations that replaced a freed one. Those from a pool are cheap, and are not counted.
    #[serde(skip)]
    pub repeats: u64,
    /// The time spent in its allocations and their frees.
    #[serde(skip)]
    pub seconds: f64,
    /// How often the site reached a new peak.
    #[serde(skip)]
    pub peaks: u64,
    #[serde(skip)]
    pub last_peak_time: u64,
}

/// One live allocation.
#[derive(Debug, Serialize)]
pub struct LiveAllocation {
    /// `None` for memory that is not mapped.
    pub address: Option<String>,
    pub bytes: u64,
    /// Since the start of the trace.
    pub allocated_at_seconds: f64,
    #[serde(flatten)]
    pub origin: Origin,
}

/// An interval over which live memory rose steadily.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Growth {
    /// The minimum at the interval's start, and what was live at its end.
    pub from_bytes: u64,
    pub to_bytes: u64,
    pub start: u64,
    pub end: u64,
}

/// An allocation that failed, and who held the memory at that moment.
#[derive(Clone, Debug, Serialize)]
pub struct FailedAllocation {
    #[serde(skip)]
    pub pid: u32,
    #[serde(skip)]
    pub process_name: Raw,
    pub at_seconds: f64,
    pub function: Function,
    pub status: i32,
    /// Zero if the size is not known.
    pub bytes: u64,
    pub device: Option<u32>,
    /// Largest first.
    pub holders: Vec<MemoryHolder>,
    /// The pids of processes that may hold more than the trace saw.
    pub partly_known: Vec<u32>,
}

/// What one library holds in one process.
#[derive(Clone, Debug, Serialize)]
pub struct MemoryHolder {
    pub pid: u32,
    pub name: Raw,
    #[serde(flatten)]
    pub origin: Origin,
    pub allocations: u64,
    pub bytes: u64,
    /// The stack of its largest allocation site.
    pub stack: Stack,
}
