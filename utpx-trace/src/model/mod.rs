//! Adds up what one process did. No I/O: events and the kernel's counters go in, and [`Totals`]
//! come out. The names of the serialised fields are those of the JSON report.

mod calls;
mod copies;
mod event;
mod kernels;
mod managed;
mod memory;

use std::collections::BTreeMap;

use serde::Serialize;
use utpx_common::api::{Memory, Op, Symbol, Vendor};

pub use calls::Calls;
pub use copies::CopiedBytes;
pub use event::{Copied, Counters, Effect, End, Event, Outcome, Tally};
pub use kernels::Kernel;
pub use managed::ManagedUse;
pub use memory::{MemoryUse, Usage};

#[derive(Debug, Default, Serialize)]
pub struct Totals {
    pub calls: BTreeMap<&'static str, Calls>,
    pub memory: MemoryUse,
    pub copied_bytes: CopiedBytes,
    /// Calls that launch a kernel.
    pub launches: u64,
    pub graph_launches: u64,
    pub kernels: Vec<Kernel>,
    pub missed: Missed,
    #[serde(skip)]
    pub managed: ManagedUse,
    /// Whether managed memory was asked of HIP.
    #[serde(skip)]
    pub managed_by_hip: bool,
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
    pub dropped_events: u64,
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
            || self.dropped_events != 0
            || self.dropped_updates != 0
    }
}

/// Whether the function copies or sets memory in a way that the table does not describe.
pub fn is_unmeasured(symbol: &Symbol) -> bool {
    matches!(symbol.op, Op::Uses { .. })
        && ["Memcpy", "Memset"].iter().any(|verb| symbol.name.contains(verb))
}

fn is_hip_managed_allocation(symbol: &Symbol) -> bool {
    symbol.vendor == Vendor::Hip && matches!(symbol.op, Op::Alloc { memory: Memory::Managed, .. })
}

#[derive(Default)]
pub struct Process {
    allocations: memory::Allocations,
    copies: copies::Copies,
    kernels: kernels::Kernels,
    managed: managed::Tracker,
    /// An exec whose launches are yet to be shared out: the most that can have come before it, and
    /// whether there was managed memory then.
    exec: Option<(u64, bool)>,
    /// Only events give these.
    batch_bytes: BTreeMap<&'static str, u64>,
}

impl Process {
    /// Events must come in the order of their times.
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Call { launches, effect } => self.apply_effect(launches, effect),
            Event::Batch { symbol, copies } => {
                let total = self.batch_bytes.entry(symbol).or_default();
                for copy in copies {
                    *total = total.saturating_add(copy.bytes);
                    self.copies.add(copy, &self.allocations);
                }
            }
            Event::Lookup { handle, generation, name } => {
                self.kernels.look_up(handle, generation, name);
            }
            Event::Alias { handle, of } => self.kernels.alias(handle, of),
            Event::Sighting { handle, generation, earlier_launches, guess } => {
                self.kernels.sight(handle, generation, earlier_launches, guess);
            }
        }
    }

    /// Whether a lookup or a registration has named the handle.
    pub fn knows_kernel(&self, handle: u64) -> bool {
        self.kernels.knows(handle)
    }

    /// Whether the probes have reported the launch of any handle.
    pub fn has_seen_kernels(&self) -> bool {
        self.kernels.has_seen_any()
    }

    /// The process became another program, after at most `launches` launches: the count is read
    /// later, and may include the new program's.
    pub fn exec(&mut self, launches: u64) {
        self.exec = self.exec.or(Some((launches, self.has_managed_memory())));
        self.allocations.clear();
        self.kernels.forget_lookups();
    }

    /// `missed` holds what the tracer knows of; the process's own losses are added to it.
    pub fn finish(mut self, counters: Counters, missed: Missed) -> Totals {
        self.advance(counters.launches);
        let Counters { tallies, handles, lost, .. } = counters;
        let entries = |counts: fn(&Symbol) -> bool| {
            let entered = tallies.iter().filter(|t| matches!(t.outcome, Outcome::Entered { .. }));
            entered.filter(|tally| counts(tally.symbol)).map(|tally| tally.calls).sum::<u64>()
        };
        let launches =
            entries(|symbol| matches!(symbol.op, Op::Launch { .. } | Op::LaunchIndirect));
        let missed = Missed {
            dropped_events: lost.events,
            dropped_updates: lost.updates,
            unmeasured_calls: lost.operands + entries(is_unmeasured),
            early_releases: self.allocations.early_releases(),
            ..missed
        };
        Totals {
            calls: calls::by_symbol(&tallies, &self.batch_bytes),
            memory: self.allocations.usage(),
            copied_bytes: self.copies.finish(&tallies, !missed.hides_calls()),
            launches,
            graph_launches: entries(|symbol| matches!(symbol.op, Op::GraphLaunch { .. })),
            kernels: self.kernels.finish(&handles, launches),
            missed,
            managed: self.managed.usage(),
            managed_by_hip: entries(is_hip_managed_allocation) != 0,
        }
    }

    fn apply_effect(&mut self, launches: u64, effect: Effect) {
        self.advance(launches);
        match effect {
            Effect::Allocated { memory, address, bytes, outlives_context, time } => {
                let allocation = memory::Allocation { memory, bytes, outlives_context, time };
                self.allocations.add(address, allocation);
            }
            Effect::Freed { address, bytes, entered } => {
                self.allocations.free(address, bytes, entered);
            }
            Effect::ContextEnded { entered } => self.allocations.end_context(entered),
            Effect::Copied(copy) => self.copies.add(copy, &self.allocations),
            Effect::Prefetched => self.managed.prefetch(),
        }
    }

    fn advance(&mut self, launches: u64) {
        if let Some((most, had_managed_memory)) = self.exec.take() {
            self.managed.advance(most.min(launches), had_managed_memory);
        }
        self.managed.advance(launches, self.has_managed_memory());
    }

    fn has_managed_memory(&self) -> bool {
        self.allocations.usage().of(Memory::Managed).live_bytes != 0
    }
}

#[cfg(test)]
mod tests;
