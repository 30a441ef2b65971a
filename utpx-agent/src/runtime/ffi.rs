//! Tables of a GPU library's functions that the agent itself calls, bypassing hooks and uprobes.
//! CUDA and HIP give their errors the same numbers.

use utpx_mirror::{DeviceError, Failure};

/// A `CUresult` or a `hipError_t`.
pub type Code = u32;
pub const SUCCESS: Code = 0;
pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_CONTEXT: Code = 201;
pub const NOT_READY: Code = 600;
pub const NOT_SUPPORTED: Code = 801;

pub type Result<T> = std::result::Result<T, DeviceError>;

pub fn check(call: &'static str, code: Code) -> Result<()> {
    let (failure, meaning) = match code {
        SUCCESS => return Ok(()),
        INVALID_VALUE => (Failure::Other, "invalid value"),
        OUT_OF_MEMORY => (Failure::OutOfMemory, "out of memory"),
        4 => (Failure::ShutDown, "the driver has shut down"),
        NOT_READY => (Failure::Other, "the GPU has not answered in time"),
        // Errors that a kernel can cause, which last until its context is destroyed.
        700 => (Failure::Crashed, "illegal address"),
        710 => (Failure::Crashed, "failed assertion"),
        214 | 220 | 226 | 702 | 714..=719 | 721 => (Failure::Crashed, "a kernel has failed"),
        NOT_SUPPORTED => (Failure::Other, "not supported"),
        _ => (Failure::Other, "see the vendor's list of errors"),
    };
    Err(DeviceError { failure, call, code, meaning })
}

/// For a call that has succeeded, at other addresses than the agent chose.
pub fn wrong_address(call: &'static str) -> DeviceError {
    let meaning = "the GPU got another address than the host's";
    DeviceError { failure: Failure::WrongAddress, call, code: NOT_SUPPORTED, meaning }
}

pub struct Function<F> {
    pub name: &'static str,
    /// `None` if this version of the library lacks it; a call then gives `NOT_SUPPORTED`.
    pub entry: Option<F>,
}

/// Declares a table, and a structure with the symbol of each of its functions. In the second form
/// the symbols are given, and become `$table::SYMBOLS`.
macro_rules! functions {
    (struct $table:ident, $visibility:vis struct $symbols:ident {
        $($field:ident($($parameter:ty),*);)+
    }) => {
        struct $table {
            $($field: $crate::runtime::ffi::Function<unsafe extern "C-unwind" fn($($parameter),*) -> Code>,)+
        }

        $visibility struct $symbols {
            $($visibility $field: &'static str,)+
        }

        impl $symbols {
            $visibility fn all(&self) -> Vec<&'static str> {
                vec![$(self.$field),+]
            }
        }

        impl $table {
            fn resolve(symbols: &$symbols, originals: &$crate::hook::Originals) -> $table {
                $table {$($field: {
                    type Entry = unsafe extern "C-unwind" fn($($parameter),*) -> Code;
                    // SAFETY: this is the address of the library's function of that name, which the
                    // vendor's backend promises to have this type.
                    let entry = |address: &u64| unsafe { std::mem::transmute::<u64, Entry>(*address) };
                    let name = symbols.$field;
                    $crate::runtime::ffi::Function { name, entry: originals.get(name).map(entry) }
                },)+}
            }
        }
    };
    (struct $table:ident { $($field:ident($($parameter:ty),*) = $name:literal;)+ }) => {
        functions!(struct $table, struct Symbols { $($field($($parameter),*);)+ });

        impl $table {
            const SYMBOLS: &Symbols = &Symbols { $($field: $name),+ };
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
