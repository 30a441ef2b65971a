//! What is specific to each GPU API.

mod cuda;
mod hip;

use utpx_common::api::Vendor;

use crate::hook::{self, Hooks, Library};

/// How a GPU API is recognised among a library's exports.
pub struct Api {
    pub vendor: Vendor,
    pub prefix: &'static str,
    pub managed_allocator: &'static str,
    /// Functions that every complete implementation also has.
    pub basics: [&'static str; 4],
}

/// The APIs that have managed memory.
pub const APIS: [Api; 2] = [
    Api {
        vendor: Vendor::Cuda,
        prefix: "cu",
        managed_allocator: "cuMemAllocManaged",
        basics: ["cuCtxGetDevice", "cuMemHostAlloc", "cuPointerGetAttribute", "cuLaunchKernel"],
    },
    Api {
        vendor: Vendor::Hip,
        prefix: "hip",
        managed_allocator: "hipMallocManaged",
        basics: ["hipGetDevice", "hipHostMalloc", "hipPointerGetAttribute", "hipLaunchKernel"],
    },
];

pub fn prepare(library: &Library) -> Result<Hooks, hook::Error> {
    if library.vendor == Vendor::Hip { hip::prepare(library) } else { cuda::prepare(library) }
}
