//! Reads kernel argument layouts from AMD code objects and HIP fat binaries.
//!
//! The formats nest. A host ELF's `.hip_fatbin` section holds one [`Unit`] for each translation
//! unit. That is a [`Bundle`], perhaps compressed, with one entry for each [`Target`]. An
//! entry is a [`CodeObject`]: an AMDGPU ELF whose metadata describes each [`Kernel`]. Each level
//! is parsed only on request; [`code_objects`] walks them all.
//!
//! ```no_run
//! let program = std::fs::read("triad")?;
//! for object in utpx_codeobject::code_objects(&program)? {
//!     for kernel in object?.kernels {
//!         println!("{} takes {} bytes", kernel.name, kernel.kernarg_size);
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Input is untrusted: nothing here panics or does I/O, and [`limits`] bounds time and memory.
//! Names are returned as found, so escape them before they reach a terminal.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    deny(
        clippy::arithmetic_side_effects,
        clippy::expect_used,
        clippy::indexing_slicing,
        clippy::panic,
        clippy::unwrap_used
    )
)]

mod bundle;
mod code_object;
mod compressed;
mod elf;
mod error;
mod format;
mod host;
mod kernel;
mod length;
pub mod limits;
mod metadata;
mod processor;
mod source;
mod table;
mod target;
mod unit;
mod walk;

pub use bundle::Bundle;
pub use code_object::CodeObject;
pub use error::Error;
pub use host::{FatbinSection, fatbin_section};
pub use kernel::{Argument, ArgumentKind, Kernel, RejectedKernel};
pub use length::image_len;
pub use target::Target;
pub use unit::{Unit, Units, units};
pub use walk::{CodeObjects, Skipped, code_objects};
