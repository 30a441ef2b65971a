//! `hsa_status_t`.

use std::ffi::c_char;
use std::num::NonZero;

use gpu_sim::MemoryError;

use crate::abi::Out;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Error(NonZero<u32>);

pub type Result<T> = std::result::Result<T, Error>;

/// Has the ABI of an `hsa_status_t`, with 0 for success.
pub type Status = Result<()>;

impl Error {
    pub const INVALID_ARGUMENT: Self = Self::new(0x1001);
    pub const OUT_OF_RESOURCES: Self = Self::new(0x1008);
    pub const INVALID_CODE_OBJECT: Self = Self::new(0x1010);
    pub const INVALID_SYMBOL_NAME: Self = Self::new(0x1013);

    const fn new(code: u32) -> Self {
        Self(NonZero::new(code).unwrap())
    }
}

impl From<MemoryError> for Error {
    fn from(error: MemoryError) -> Self {
        match error {
            MemoryError::Exhausted => Self::OUT_OF_RESOURCES,
            MemoryError::BadRange | MemoryError::AlreadyRegistered => Self::INVALID_ARGUMENT,
        }
    }
}

pub extern "C" fn describe(status: Status, out: Out<*const c_char>) -> Status {
    let text = match status {
        Ok(()) => c"success",
        Err(Error::INVALID_ARGUMENT) => c"an argument is not valid",
        Err(Error::OUT_OF_RESOURCES) => c"the simulated GPU is out of memory",
        Err(Error::INVALID_CODE_OBJECT) => c"the code object is not valid",
        Err(Error::INVALID_SYMBOL_NAME) => c"the code object has no such symbol",
        Err(_) => return Err(Error::INVALID_ARGUMENT),
    };
    out.set(text.as_ptr())
}
