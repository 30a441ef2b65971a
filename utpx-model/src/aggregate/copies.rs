//! Classifies copies by direction, and counts the tiny and the pageable ones.

use std::collections::BTreeMap;

use utpx_common::api::{Direction, Memory, Op};

use super::allocations::Allocations;
use crate::recorded::{Endpoint, Tally, Transfer};
use crate::report::{ByDirection, CopiedBytes, CopyStats, TINY_BYTES, Traffic};
use crate::units::to_seconds;

/// Faster than PCIe, so an asynchronous copy that returns sooner has not waited for its data.
const BYTES_PER_NANOSECOND: u64 = 64;
/// A smaller copy takes less time than a call into a busy driver, so its duration proves nothing.
const MIN_CONCLUSIVE_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Side {
    Host,
    Device,
}

/// The source and the destination. `None` is an address in no known allocation.
type Sides = (Option<Side>, Option<Side>);

/// The call that made a copy.
#[derive(Clone, Copy, Default)]
pub struct CopyCall {
    /// The function's name fixes the direction, so the kernel's byte counter can replace the
    /// events.
    pub explicit: bool,
    pub asynchronous: bool,
    pub nanoseconds: u64,
}

#[derive(Default)]
pub struct Copies {
    /// Keyed by sides, and by whether the direction was explicit.
    traffic: BTreeMap<(Sides, bool), Traffic>,
    tiny: Traffic,
    /// Copies whose host buffer is in no known allocation.
    unpinned: Traffic,
    /// The `unpinned` copies that were asynchronous, yet took as long as the transfer.
    blocking: Traffic,
}

impl Copies {
    pub fn add(&mut self, copied: Transfer, call: CopyCall, allocations: &Allocations) {
        let Transfer { dst, src, bytes } = copied;
        let side = |end| match end {
            Endpoint::Host(_) => Some(Side::Host),
            Endpoint::Device(_) | Endpoint::Opaque => Some(Side::Device),
            Endpoint::At(address) => allocations.memory_at(address).map(|memory| match memory {
                Memory::Device | Memory::Managed => Side::Device,
                Memory::Pinned => Side::Host,
            }),
        };
        let copy = Traffic { copies: 1, bytes, seconds: to_seconds(call.nanoseconds) };
        let sides = (side(src), side(dst));
        self.traffic.entry((sides, call.explicit)).or_default().add(copy);
        if bytes <= TINY_BYTES {
            self.tiny.add(copy);
        }
        let opposite = match sides {
            (Some(Side::Device), _) => dst,
            (_, Some(Side::Device)) => src,
            _ => return,
        };
        if let Endpoint::Host(address) | Endpoint::At(address) = opposite
            && allocations.memory_at(address).is_none()
        {
            self.unpinned.add(copy);
            let waited =
                bytes >= MIN_CONCLUSIVE_BYTES && call.nanoseconds >= bytes / BYTES_PER_NANOSECOND;
            if call.asynchronous && waited {
                self.blocking.add(copy);
            }
        }
    }

    /// Copies with an explicit direction take their bytes from the kernel's counters, which stay
    /// exact when the ring buffer overflows.
    pub fn bytes(&self, tallies: &[Tally], saw_all_allocations: bool) -> CopiedBytes {
        let explicit = tallies
            .iter()
            .filter_map(|tally| Some((explicit_sides(tally.function.op)?, tally.bytes)));
        let seen = self.traffic.iter().filter(|((_, explicit), _)| !explicit);
        let mut copied = CopiedBytes::default();
        for (sides, bytes) in seen.map(|((sides, _), it)| (*sides, it.bytes)).chain(explicit) {
            let total = row(&mut copied, sides, saw_all_allocations);
            *total = total.saturating_add(bytes);
        }
        copied
    }

    pub fn usage(&self, saw_all_allocations: bool) -> CopyStats {
        let mut directions = ByDirection::<Traffic>::default();
        for ((sides, _), traffic) in &self.traffic {
            row(&mut directions, *sides, saw_all_allocations).add(*traffic);
        }
        let pageable = if saw_all_allocations { self.unpinned } else { self.blocking };
        CopyStats { directions, tiny: self.tiny, pageable }
    }
}

/// An unknown address opposite device memory is assumed to be pageable host memory, provided that
/// no allocation was missed. Opposite anything else it is more likely to be device memory from
/// another source, such as a module's variable.
/// no allocation was missed. Opposite anything else it is more likely to be device memory that
/// came from elsewhere, such as a module's variable.
fn row<T>(table: &mut ByDirection<T>, sides: Sides, saw_all_allocations: bool) -> &mut T {
    use Side::{Device, Host};
    match sides {
        (Some(Host), Some(Device)) => &mut table.host_to_device,
        (Some(Device), Some(Host)) => &mut table.device_to_host,
        (Some(Device), Some(Device)) => &mut table.device_to_device,
        (Some(Host), Some(Host)) => &mut table.host_to_host,
        (None, Some(Device)) if saw_all_allocations => &mut table.host_to_device,
        (Some(Device), None) if saw_all_allocations => &mut table.device_to_host,
        _ => &mut table.unknown,
    }
}

pub fn has_explicit_direction(op: &Op) -> bool {
    explicit_sides(op).is_some()
}

fn explicit_sides(op: &Op) -> Option<Sides> {
    use Side::{Device, Host};
    let Op::Copy { direction, .. } = op else { return None };
    let (src, dst) = match direction {
        Direction::HostToDevice => (Host, Device),
        Direction::DeviceToHost => (Device, Host),
        Direction::DeviceToDevice => (Device, Device),
        Direction::HostToHost => (Host, Host),
        Direction::Unified | Direction::Kind(_) => return None,
    };
    Some((Some(src), Some(dst)))
}
