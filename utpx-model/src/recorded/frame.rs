//! One frame of a call stack.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::demangle;
use crate::text::{self, Raw};

const MAX_FUNCTION_CHARS: usize = 120;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    /// The name of the file with the code. `None` for code in no file.
    pub library: Option<Raw>,
    /// Of the return address, in that file; or else the address itself.
    pub offset: u64,
    /// Mangled.
    pub symbol: Option<Raw>,
    pub file: Option<Raw>,
    pub line: Option<u32>,
}

impl Frame {
    /// The function, or else the place in the library.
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
