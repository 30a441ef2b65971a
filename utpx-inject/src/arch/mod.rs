//! What depends on the CPU architecture. A port adds a module with the same items.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("utpx-inject supports only x86-64 Linux; a port starts in src/arch");

mod x86_64;

pub use x86_64::*;
