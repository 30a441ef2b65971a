//! The traced thread's registers and calling convention.

// `cargo xtask ebpf` sets `bpf_target_arch`. Clippy checks the probes for the host.
#[cfg(not(any(bpf_target_arch = "x86_64", target_arch = "x86_64")))]
compile_error!("the probes read only x86-64 registers; build them with `cargo xtask ebpf`");

mod x86_64;

pub use x86_64::*;
