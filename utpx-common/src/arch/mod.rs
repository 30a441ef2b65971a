//! What depends on the CPU's instruction set. Every crate that ships depends on this one, so a
//! build for another target stops here.

#[cfg(not(all(target_arch = "x86_64", target_pointer_width = "64", target_os = "linux")))]
compile_error!("utpx supports only x86-64 Linux; a port starts with each crate's `arch` module");

mod x86_64;

pub use x86_64::*;
