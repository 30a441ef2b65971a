//! `CUresult`.

use std::ffi::{CStr, c_char};
use std::num::NonZero;

use gpu_sim::MemoryError;

use crate::abi::Out;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Error(NonZero<u32>);

pub type Result<T> = std::result::Result<T, Error>;

/// Has the ABI of a `CUresult`, with 0 for success.
pub type Status = Result<()>;

macro_rules! errors {
    ($($name:ident = $code:literal,)+) => {
        impl Error {
            $(pub const $name: Self = Self(NonZero::new($code).unwrap());)+
        }

        fn name_of(code: u32) -> Option<&'static CStr> {
            let name = match code {
                0 => "CUDA_SUCCESS\0",
                $($code => concat!("CUDA_ERROR_", stringify!($name), "\0"),)+
                _ => return None,
            };
            CStr::from_bytes_with_nul(name.as_bytes()).ok()
        }
    };
}

errors! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEINITIALIZED = 4,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CONTEXT_IS_DESTROYED = 709,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_UNMATCHED = 903,
    STREAM_CAPTURE_ISOLATION = 905,
    STREAM_CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
}

impl Error {
    pub const fn code(self) -> u32 {
        self.0.get()
    }
}

impl From<MemoryError> for Error {
    fn from(error: MemoryError) -> Self {
        match error {
            MemoryError::Exhausted => Self::OUT_OF_MEMORY,
            MemoryError::BadRange => Self::INVALID_VALUE,
            MemoryError::AlreadyRegistered => Self::HOST_MEMORY_ALREADY_REGISTERED,
        }
    }
}

/// Fails with `INVALID_VALUE` unless the arguments are `valid`.
pub fn require(valid: bool) -> Status {
    valid.then_some(()).ok_or(Error::INVALID_VALUE)
}

pub extern "C" fn name(code: u32, out: Out<*const c_char>) -> Status {
    let name = name_of(code);
    out.set(name.map_or(std::ptr::null(), CStr::as_ptr))?;
    require(name.is_some())
}
