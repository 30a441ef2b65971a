//! Every type that a recording stores.

mod agent_status;
mod call;
mod entry;
mod environment;
mod frame;
mod identity;
mod kfd;
mod kinds;

pub use agent_status::AgentStatus;
pub use call::{
    Action, Call, Counters, Endpoint, Event, FaultCause, Function, Lost, MemoryName, Outcome,
    ReturnFault, Shape, Tally, Transfer,
};
pub use entry::{Entry, ProcessId, ProcessInfo, Scope, TraceHeader, TraceMissed, VendorName};
pub use environment::Environment;
pub use frame::Frame;
pub use identity::{Gpu, Identity};
pub use kfd::{AmdGpu, Topology};
pub use kinds::Kinds;

pub use crate::text::Raw;
