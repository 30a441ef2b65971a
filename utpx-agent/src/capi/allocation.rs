//! `utpx_allocation`, and the constants that go in it.

use utpx_common::api::Memory;

use crate::runtime::access;
use crate::runtime::allocations::{Allocation, Placement};
use crate::vendors;

const KIND_MANAGED: u32 = 1;
const KIND_DEVICE: u32 = 2;
const KIND_PINNED: u32 = 3;

const HOME_HOST: u32 = 1;
const HOME_DEVICE: u32 = 2;
const HOME_MIRROR: u32 = 3;
const HOME_DEMOTED: u32 = 4;
const HOME_NATIVE: u32 = 5;

/// New members go at the end, and mean "unknown" when they are 0.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
pub struct Description {
    id: u64,
    start: u64,
    size: u64,
    kind: u32,
    home: u32,
    vendor: u32,
    device: i32,
}

impl Description {
    /// Its size in version 1 of the API.
    pub const FIRST_SIZE: usize = 40;

    pub fn of(allocation: &Allocation) -> Description {
        let Allocation { id, span, memory, vendor, device, .. } = *allocation;
        let (kind, home) = match memory {
            Memory::Managed => (KIND_MANAGED, home_of_managed(span.start.0)),
            Memory::Device => (KIND_DEVICE, HOME_DEVICE),
            Memory::Pinned => (KIND_PINNED, HOME_HOST),
        };
        let vendor = vendors::api_of(vendor).public_id;
        let (start, size, device) = (span.start.0, span.len(), device.unwrap_or(-1));
        Description { id, start, size, kind, home, vendor, device }
    }
}

fn home_of_managed(start: u64) -> u32 {
    match access::find(start).map(|managed| managed.placement) {
        Some(Placement::Mirrored) => HOME_MIRROR,
        Some(Placement::Demoted) => HOME_DEMOTED,
        Some(Placement::Pinned) => HOME_HOST,
        Some(Placement::Device) => HOME_DEVICE,
        Some(Placement::Native) | None => HOME_NATIVE,
    }
}
