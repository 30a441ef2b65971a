//! Wrappers of the library functions that let the kernel, another process or a device access the
//! program's memory, where the agent could not serve a page fault.
//!
//! The agent exports them under their original names, which is enough when it is preloaded;
//! otherwise `got` redirects the calls here. Each calls the definition that the caller would have
//! reached without the agent.

mod cleanup;
mod io;
mod mpi;
mod system;
mod verbs;
