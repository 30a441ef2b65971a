//! Adds up what one process did. No I/O: events and the kernel's counters go in, and [`Totals`]
//! come out. The names of the serialised fields are those of the JSON report.

mod calls;
mod copies;
mod devices;
mod growth;
mod kernels;
mod managed;
mod memory;
mod physical;
mod process;
mod sites;
mod stacks;
mod totals;
mod unwatched;

pub use calls::{Calls, is_failure};
pub use copies::{CopiedBytes, CopyUse, TINY_BYTES, Traffic};
pub use growth::Growth;
pub use kernels::Kernel;
pub use managed::ManagedUse;
pub use memory::Live;
pub use process::Process;
pub use sites::{DeviceMemory, LibraryMemory, MemoryUse, Origin, Site, Usage, memory_name};
pub use stacks::{Stack, StackCalls, is_runtime_library};
pub use totals::{Missed, Totals};

pub fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

#[cfg(test)]
pub mod tests;
