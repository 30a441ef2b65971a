//! `utpx_allocation`, and the constants that go in it.

use utpx_common::api::{Memory, Vendor};

use crate::runtime::access;
use crate::runtime::events::Allocation;
use crate::runtime::unmirrored::Home;

const VENDOR_CUDA: u32 = 1;
const VENDOR_HIP: u32 = 2;

const KIND_MANAGED: u32 = 1;
const KIND_DEVICE: u32 = 2;
const KIND_PINNED: u32 = 3;

const HOME_HOST: u32 = 1;
const HOME_DEVICE: u32 = 2;
const HOME_MIRROR: u32 = 3;
const HOME_DEMOTED: u32 = 4;
const HOME_NATIVE: u32 = 5;

/// New members go at the end, and mean "unknown" when they are 0.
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
    /// In version 1.
    pub const FIRST_SIZE: usize = 40;

    pub fn of(allocation: &Allocation) -> Description {
        let Allocation { id, span, memory, vendor, device } = *allocation;
        let (kind, home) = match memory {
            Memory::Managed => (KIND_MANAGED, home_of_managed(span.start.0)),
            Memory::Device => (KIND_DEVICE, HOME_DEVICE),
            Memory::Pinned => (KIND_PINNED, HOME_HOST),
        };
        let vendor = match vendor {
            Vendor::Cuda => VENDOR_CUDA,
            Vendor::Hip => VENDOR_HIP,
            Vendor::Xpu => unreachable!("the agent hooks no XPU library"),
        };
        let (start, size, device) = (span.start.0, span.len(), device.unwrap_or(-1));
        Description { id, start, size, kind, home, vendor, device }
    }
}

fn home_of_managed(start: u64) -> u32 {
    match access::find(start).map(|managed| managed.home) {
        Some(Home::Mirror) => HOME_MIRROR,
        Some(Home::Demoted) => HOME_DEMOTED,
        Some(Home::Pinned) => HOME_HOST,
        Some(Home::Device) => HOME_DEVICE,
        Some(Home::Native) | None => HOME_NATIVE,
    }
}
