//! Aggregates one process's events and kernel counters into [`Totals`].
//!
//! [`ProcessState`] passes each event to the trackers that it concerns. Each tracker owns its data,
//! and bounds the memory that a traced process can make the tracer use.

mod allocations;
mod calls;
mod contexts;
mod copies;
mod growth;
mod kernels;
mod managed;
mod physical;
mod process;
mod sites;
mod stacks;
mod unconfirmed;

pub use calls::is_failure;
pub use process::ProcessState;

pub use crate::report::{Totals, is_runtime_library, memory_name};

#[cfg(test)]
pub mod tests;
