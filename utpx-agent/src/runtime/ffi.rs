//! Tables of a GPU library's functions that the agent itself calls, past hooks and uprobes.
//! CUDA and HIP number their errors alike.

use utpx_mirror::{DeviceError, Failure};

/// A `CUresult` or a `hipError_t`.
pub type Code = u32;
pub const SUCCESS: Code = 0;
pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_CONTEXT: Code = 201;
pub const NOT_SUPPORTED: Code = 801;

pub type Result<T> = std::result::Result<T, DeviceError>;

pub fn check(call: &'static str, code: Code) -> Result<()> {
    let (failure, meaning) = match code {
        SUCCESS => return Ok(()),
        INVALID_VALUE => (Failure::Other, "invalid value"),
        OUT_OF_MEMORY => (Failure::OutOfMemory, "out of memory"),
        4 => (Failure::ShutDown, "the driver has shut down"),
        // What a kernel can cause, and what then lasts until its context is destroyed.
        700 => (Failure::Crashed, "illegal address"),
        710 => (Failure::Crashed, "failed assertion"),
        214 | 220 | 226 | 702 | 714..=719 | 721 => (Failure::Crashed, "a kernel has failed"),
        NOT_SUPPORTED => (Failure::Other, "not supported"),
        _ => (Failure::Other, "see the vendor's list of errors"),
    };
    Err(DeviceError { failure, call, code, meaning })
}

pub struct Function<F> {
    pub name: &'static str,
    /// `None` if this version of the library lacks it; a call then gives `NOT_SUPPORTED`.
    pub entry: Option<F>,
}

/// Declares a table. A function may have one name for each vendor.
macro_rules! functions {
    (struct $table:ident { $($field:ident($($parameter:ty),*) = $($name:literal)|+;)+ }) => {
        struct $table {
            $($field: $crate::runtime::ffi::Function<unsafe extern "C-unwind" fn($($parameter),*) -> Code>,)+
        }

        impl $table {
            const SYMBOLS: &[&str] = &[$($($name),+),+];

            fn resolve(originals: &$crate::hook::Originals) -> $table {
                $table {$($field: {
                    let names = [$($name),+];
                    let name = names.into_iter().find(|name| originals.contains_key(name));
                    let entry = name.map(|name| {
                        type Entry = unsafe extern "C-unwind" fn($($parameter),*) -> Code;
                        // SAFETY: this is the address of the library's function of that name.
                        unsafe { std::mem::transmute::<u64, Entry>(originals[name]) }
                    });
                    $crate::runtime::ffi::Function { name: name.unwrap_or(names[0]), entry }
                },)+}
            }
        }
    };
}

/// Calls a table's function, for its code. `quick` is for one that only reads the thread's state,
/// at every launch.
macro_rules! code {
    ($this:ident.$field:ident($($argument:expr),*)) => {
        $crate::boundary::call_library(|| code!(quick $this.$field($($argument),*)))
    };
    (quick $this:ident.$field:ident($($argument:expr),*)) => {
        match $this.table.$field.entry {
            // SAFETY: the signature is the library's. Addresses and handles come from the library,
            // from the mirror, or from a call that the program is making with them.
            Some(function) => unsafe { function($($argument),*) },
            None => $crate::runtime::ffi::NOT_SUPPORTED,
        }
    };
}

/// Calls it for a `Result`. With `out` among the arguments, the value is what was stored there.
macro_rules! call {
    ($this:ident.$field:ident($($argument:expr),*)) => {
        $crate::runtime::ffi::check($this.table.$field.name, code!($this.$field($($argument),*)))
    };
    ($out:ident <- $($call:tt)+) => {{
        let mut value = Default::default();
        let $out = &mut value;
        call!($($call)+).map(|()| value)
    }};
}

pub(crate) use {call, code, functions};
