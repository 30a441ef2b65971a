//! Copies by direction, and those of the kinds that waste time. Managed memory counts as the
//! device's, pinned memory as the host's.

use std::collections::BTreeMap;

use serde::Serialize;
use utpx_common::api::{Direction, Memory, Op};

use super::memory::Allocations;
use super::seconds;
use crate::recorded::{Endpoint, Tally, Transfer};

/// A copy of this size or less takes about as long as an empty one.
pub const TINY_BYTES: u64 = 4 << 10;

/// No link is this fast, so an asynchronous copy that returns sooner has not waited for its data.
const BYTES_PER_NANOSECOND: u64 = 64;
/// The same says nothing of a copy that is shorter than a busy driver's call.
const TELLING_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ByDirection<T> {
    pub host_to_device: T,
    pub device_to_host: T,
    pub device_to_device: T,
    pub host_to_host: T,
    pub unknown: T,
}

pub type CopiedBytes = ByDirection<u64>;

impl<T: Copy> ByDirection<T> {
    pub fn rows(&self) -> [(&'static str, T); 5] {
        [
            ("host to device", self.host_to_device),
            ("device to host", self.device_to_host),
            ("device to device", self.device_to_device),
            ("host to host", self.host_to_host),
            ("unknown direction", self.unknown),
        ]
    }

    /// An unknown address opposite device memory is taken for pageable host memory, provided that
    /// no allocation was missed. Opposite anything else it is more likely to be device memory that
    /// came from elsewhere, such as a module's variable.
    fn of(&mut self, sides: Sides, saw_all_allocations: bool) -> &mut T {
        use Side::{Device, Host};
        match sides {
            (Some(Host), Some(Device)) => &mut self.host_to_device,
            (Some(Device), Some(Host)) => &mut self.device_to_host,
            (Some(Device), Some(Device)) => &mut self.device_to_device,
            (Some(Host), Some(Host)) => &mut self.host_to_host,
            (None, Some(Device)) if saw_all_allocations => &mut self.host_to_device,
            (Some(Device), None) if saw_all_allocations => &mut self.device_to_host,
            _ => &mut self.unknown,
        }
    }
}

/// Some copies. The time is that of their calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Traffic {
    pub copies: u64,
    pub bytes: u64,
    pub seconds: f64,
}

impl Traffic {
    pub fn add(&mut self, other: Traffic) {
        self.copies += other.copies;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.seconds += other.seconds;
    }
}

/// What the events show of the copies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct CopyUse {
    #[serde(flatten)]
    pub directions: ByDirection<Traffic>,
    pub tiny: Traffic,
    /// Between the device and host memory that is not pinned. If allocations were missed, only
    /// those that gave themselves away by blocking.
    pub pageable: Traffic,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Side {
    Host,
    Device,
}

/// The source's and the destination's. `None` is an address in no known allocation.
type Sides = (Option<Side>, Option<Side>);

/// How a copy was made.
#[derive(Clone, Copy, Default)]
pub struct Manner {
    /// Its function gives its direction, so the kernel's count of its bytes can stand in.
    pub declared: bool,
    pub asynchronous: bool,
    pub nanoseconds: u64,
}

#[derive(Default)]
pub struct Copies {
    /// By sides, and by whether they were declared.
    traffic: BTreeMap<(Sides, bool), Traffic>,
    tiny: Traffic,
    /// Their host end is in no known allocation.
    unpinned: Traffic,
    /// Those of them that were asynchronous, and took as long as their data does.
    blocking: Traffic,
}

impl Copies {
    pub fn add(&mut self, copied: Transfer, manner: Manner, allocations: &Allocations) {
        let Transfer { dst, src, bytes } = copied;
        let side = |end| match end {
            Endpoint::Host(_) => Some(Side::Host),
            Endpoint::Device(_) | Endpoint::Opaque => Some(Side::Device),
            Endpoint::At(address) => allocations.memory_at(address).map(|memory| match memory {
                Memory::Device | Memory::Managed => Side::Device,
                Memory::Pinned => Side::Host,
            }),
        };
        let copy = Traffic { copies: 1, bytes, seconds: seconds(manner.nanoseconds) };
        let sides = (side(src), side(dst));
        self.traffic.entry((sides, manner.declared)).or_default().add(copy);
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
                bytes >= TELLING_BYTES && manner.nanoseconds >= bytes / BYTES_PER_NANOSECOND;
            if manner.asynchronous && waited {
                self.blocking.add(copy);
            }
        }
    }

    /// The bytes of copies whose function gives their direction are the kernel's count, which no
    /// full buffer can lower.
    pub fn bytes(&self, tallies: &[Tally], saw_all_allocations: bool) -> CopiedBytes {
        let declared = tallies
            .iter()
            .filter_map(|tally| Some((declared_sides(tally.function.op)?, tally.bytes)));
        let seen = self.traffic.iter().filter(|((_, declared), _)| !declared);
        let mut copied = CopiedBytes::default();
        for (sides, bytes) in seen.map(|((sides, _), it)| (*sides, it.bytes)).chain(declared) {
            let total = copied.of(sides, saw_all_allocations);
            *total = total.saturating_add(bytes);
        }
        copied
    }

    pub fn usage(&self, saw_all_allocations: bool) -> CopyUse {
        let mut directions = ByDirection::<Traffic>::default();
        for ((sides, _), traffic) in &self.traffic {
            directions.of(*sides, saw_all_allocations).add(*traffic);
        }
        let pageable = if saw_all_allocations { self.unpinned } else { self.blocking };
        CopyUse { directions, tiny: self.tiny, pageable }
    }
}

pub fn is_declared(op: &Op) -> bool {
    declared_sides(op).is_some()
}

fn declared_sides(op: &Op) -> Option<Sides> {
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
