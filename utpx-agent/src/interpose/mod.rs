//! Functions of other libraries that let the kernel, another process or a device reach the
//! program's memory, where no fault can be served.
//!
//! The agent exports these under their own names, so they work only when it is preloaded. Each ends
//! in the definition that the caller would have reached without the agent.

mod io;
mod mpi;
mod next;
mod verbs;
