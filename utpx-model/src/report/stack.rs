//! Call stacks, and which of their frames belong to the vendor's runtime.

use std::fmt;
use std::rc::Rc;

use serde::{Serialize, Serializer};
use utpx_common::api::Vendor;

use crate::recorded::{Frame, Function, Raw};
use crate::{demangle, text};

const MAX_FUNCTION_CHARS: usize = 120;

/// Libraries that only forward a call. The calling library is the innermost that is none of these.
const RUNTIME_LIBRARIES: [&[u8]; 3] = [b"libcudart", b"libutpx.so", b"libucm_cuda.so"];

/// The symbols of a static CUDA runtime's own functions.
const INTERNAL_PREFIXES: [&[u8]; 2] = [b"libcudart_static_", b"__cudart"];

pub fn is_runtime_library(library: &[u8]) -> bool {
    Vendor::of_file_name(library).is_some()
        || RUNTIME_LIBRARIES.iter().any(|it| library.starts_with(it))
}

impl Frame {
    /// The demangled function, or else the library and offset.
    pub fn function(&self) -> String {
        match (&self.symbol, &self.library) {
            (Some(symbol), _) => text::cut(&demangle::readable(symbol), MAX_FUNCTION_CHARS),
            (None, Some(library)) => format!("{library}+{:#x}", self.offset),
            (None, None) => format!("{:#x}", self.offset),
        }
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.function())?;
        match (&self.file, self.line, &self.library) {
            (Some(file), Some(line), _) => write!(f, " at {file}:{line}"),
            (_, _, Some(library)) if self.symbol.is_some() => write!(f, " in {library}"),
            _ => Ok(()),
        }
    }
}

/// Innermost frame first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stack(Rc<[Frame]>);

impl Stack {
    pub fn new(frames: Vec<Frame>) -> Self {
        Self(frames.into())
    }

    /// The frame that called the vendor's runtime.
    fn caller(&self) -> Option<&Frame> {
        let is_outside = |frame: &&Frame| !frame.library.as_deref().is_some_and(is_runtime_library);
        self.0.iter().find(is_outside).or(self.0.last())
    }

    /// Leaves out the innermost frames that are internal to the runtime, and have no name that a
    /// programmer would recognise.
    pub fn without_runtime_frames(&self) -> &[Frame] {
        let is_internal = |frame: &&Frame| match &frame.symbol {
            Some(symbol) => INTERNAL_PREFIXES.iter().any(|prefix| symbol.starts_with(prefix)),
            None => frame.library.as_deref().is_some_and(is_runtime_library),
        };
        &self.0[self.0.iter().take_while(is_internal).count()..]
    }

    pub fn has_names(&self) -> bool {
        self.0.iter().any(|frame| frame.symbol.is_some())
    }

    pub fn library(&self) -> Option<Raw> {
        self.caller()?.library.clone()
    }
}

impl Serialize for Stack {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Named<'a> {
            function: Option<String>,
            #[serde(flatten)]
            frame: &'a Frame,
        }
        let function = |frame: &Frame| frame.symbol.as_deref().map(demangle::readable);
        out.collect_seq(self.0.iter().map(|frame| Named { function: function(frame), frame }))
    }
}

/// The calls of one function from one stack.
#[derive(Clone, Debug, Serialize)]
pub struct StackCalls {
    pub function: Function,
    pub calls: u64,
    pub bytes: u64,
    pub seconds: f64,
    pub stack: Stack,
}
