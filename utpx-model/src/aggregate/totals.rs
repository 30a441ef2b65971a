//! What one process did, and why that may fall short.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{
    Calls, CopiedBytes, CopyUse, DeviceMemory, Growth, Kernel, LibraryMemory, Live, ManagedUse,
    MemoryUse, Site, StackCalls, Usage,
};
use crate::recorded::ReturnFault;

#[derive(Debug, Default, Serialize)]
pub struct Totals {
    pub calls: BTreeMap<&'static str, Calls>,
    pub memory: MemoryUse,
    pub memory_by_device: Vec<DeviceMemory>,
    pub memory_by_library: Vec<LibraryMemory>,
    /// Those with the most live bytes are first.
    pub allocation_sites: Vec<Site>,
    pub largest_live: Vec<Live>,
    pub copied_bytes: CopiedBytes,
    pub copies: CopyUse,
    /// Calls that launch a kernel.
    pub launches: u64,
    pub graph_launches: u64,
    pub kernels: Vec<Kernel>,
    pub stacks: Vec<StackCalls>,
    pub missed: Missed,
    #[serde(skip)]
    pub growth: Option<Growth>,
    #[serde(skip)]
    pub managed: ManagedUse,
    /// What was asked for in calls without a return probe. It is not in `memory`.
    #[serde(skip)]
    pub managed_requests: Usage,
    /// The first of each cause.
    #[serde(skip)]
    pub return_faults: Vec<ReturnFault>,
    /// Whether managed memory was asked of HIP.
    #[serde(skip)]
    pub managed_by_hip: bool,
}

impl Totals {
    pub fn all_calls(&self) -> u64 {
        self.calls.values().fold(0, |sum, calls| calls.count.saturating_add(sum))
    }

    /// With what was only seen to be asked for. The peak may be too high if there is both.
    pub fn all_managed(&self) -> Usage {
        let (seen, asked) = (self.memory.managed, self.managed_requests);
        Usage {
            allocations: seen.allocations + asked.allocations,
            live_allocations: seen.live_allocations + asked.live_allocations,
            live_bytes: seen.live_bytes.saturating_add(asked.live_bytes),
            peak_bytes: seen.peak_bytes.saturating_add(asked.peak_bytes),
        }
    }

    /// The sites that have live allocations.
    pub fn outstanding(&self) -> impl Iterator<Item = &Site> {
        self.allocation_sites.iter().filter(|site| site.usage.live_allocations != 0)
    }
}

/// Why totals may fall short.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Missed {
    /// The process could call a GPU library before the probes were in.
    pub late_attach: bool,
    /// It mapped a GPU library that could not be probed.
    pub unprobed_library: bool,
    /// There were no return probes.
    pub returns: bool,
    /// Calls that got none, because the process switches stacks.
    pub unwatched_calls: u64,
    /// Its counts may be mixed with those of another process that had its pid.
    pub reused_pid: bool,
    /// Launches were counted only in windows.
    #[serde(skip)]
    pub sampled: bool,
    pub dropped_events: u64,
    /// Those of `dropped_events` that were calls, and not names or parts of a batch.
    pub dropped_calls: u64,
    pub dropped_stacks: u64,
    pub dropped_updates: u64,
    /// Calls whose bytes are unknown, wholly or in part.
    pub unmeasured_calls: u64,
    /// Allocations that were taken to end with a context, and were freed later.
    pub early_releases: u64,
}

impl Missed {
    /// Whether a whole call, or what it did, may have gone unseen.
    pub fn hides_calls(&self) -> bool {
        self.late_attach
            || self.unprobed_library
            || self.returns
            || self.unwatched_calls != 0
            || self.reused_pid
            || self.dropped_events != 0
            || self.dropped_updates != 0
    }
}
