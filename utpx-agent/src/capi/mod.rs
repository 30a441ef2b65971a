//! The C API of `include/utpx.h`.

mod allocation;
mod exports;
