//! `libhsa-runtime64.so.1` on the simulated GPU: what the real HIP runtime needs of AMD's ROCr.
//!
//! [`exports`] lists the symbols. HIP is the only caller, so its arguments are mostly trusted, and
//! whatever it asks that is not simulated ends the process with a message.

mod abi;
mod agent;
mod blit;
mod code_object;
mod copy;
mod executable;
mod exports;
mod kernel;
mod memory;
mod packet;
mod pointer;
mod pool;
mod process;
mod queue;
mod signal;
mod status;
mod svm;
mod system;
mod worker;
