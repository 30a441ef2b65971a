//! Functions of other libraries that let the kernel, another process or a device reach the
//! program's memory, where no fault can be served.
//!
//! The agent exports these under their own names, which is enough when it is preloaded; otherwise
//! `got` sends the calls here. Each ends in the definition that the caller would have reached
//! without the agent.

mod cleanup;
mod io;
mod mpi;
mod system;
mod verbs;
