//! Everything that depends on the instruction set or its calling convention.
//!
//! A port adds a module beside `x86_64` that exports the same names.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux", target_env = "gnu")))]
compile_error!("the utpx agent supports only x86_64-unknown-linux-gnu; a port starts in src/arch");

#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;
