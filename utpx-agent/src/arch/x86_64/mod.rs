//! x86-64 with the System V calling convention.

mod shim;

pub use self::shim::REGISTER_ARGS;
pub(crate) use self::shim::word_shim;
