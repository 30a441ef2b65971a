//! Copied bytes by direction. Managed memory counts as the device's, pinned memory as the host's.

use std::collections::HashMap;

use serde::Serialize;
use utpx_common::api::{Direction, Memory, Op};

use super::memory::Allocations;
use super::{Copied, End, Tally};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct CopiedBytes {
    pub host_to_device: u64,
    pub device_to_host: u64,
    pub device_to_device: u64,
    pub host_to_host: u64,
    pub unknown: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Side {
    Host,
    Device,
}

/// Bytes by source and destination. `None` is an address in no known allocation.
#[derive(Default)]
pub struct Copies(HashMap<(Option<Side>, Option<Side>), u64>);

impl Copies {
    pub fn add(&mut self, Copied { dst, src, bytes }: Copied, allocations: &Allocations) {
        let side = |end| match end {
            End::Host => Some(Side::Host),
            End::Device => Some(Side::Device),
            End::At(address) => allocations.memory_at(address).map(|memory| match memory {
                Memory::Device | Memory::Managed => Side::Device,
                Memory::Pinned => Side::Host,
            }),
        };
        let total = self.0.entry((side(src), side(dst))).or_default();
        *total = total.saturating_add(bytes);
    }

    /// Adds the copies whose function gives their direction, which only the kernel counted.
    ///
    /// An unknown address opposite device memory is taken for pageable host memory, provided that
    /// no allocation was missed. Opposite anything else it is more likely to be device memory that
    /// came from elsewhere, such as a module's variable.
    pub fn finish(self, tallies: &[Tally], saw_all_allocations: bool) -> CopiedBytes {
        use Side::{Device, Host};
        let declared = tallies.iter().filter_map(|tally| {
            let Op::Copy { direction, .. } = tally.symbol.op else { return None };
            let (src, dst) = match direction {
                Direction::HostToDevice => (Host, Device),
                Direction::DeviceToHost => (Device, Host),
                Direction::DeviceToDevice => (Device, Device),
                Direction::HostToHost => (Host, Host),
                Direction::Unified | Direction::Kind(_) => return None,
            };
            Some(((Some(src), Some(dst)), tally.bytes))
        });
        let mut copied = CopiedBytes::default();
        for (sides, bytes) in self.0.into_iter().chain(declared) {
            let total = match sides {
                (Some(Host), Some(Device)) => &mut copied.host_to_device,
                (Some(Device), Some(Host)) => &mut copied.device_to_host,
                (Some(Device), Some(Device)) => &mut copied.device_to_device,
                (Some(Host), Some(Host)) => &mut copied.host_to_host,
                (None, Some(Device)) if saw_all_allocations => &mut copied.host_to_device,
                (Some(Device), None) if saw_all_allocations => &mut copied.device_to_host,
                _ => &mut copied.unknown,
            };
            *total = total.saturating_add(bytes);
        }
        copied
    }
}
