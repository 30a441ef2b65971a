//! Demangles C++ names, with limits: substitutions let a short name expand exponentially.

use std::fmt;

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

use crate::text;

const MAX_LEN: usize = 64 << 10;

/// The crate's default is too shallow for the nested lambdas in PyTorch's kernels.
const MAX_DEPTH: u32 = 256;

/// The name as plain text, demangled if that can be done.
pub fn readable(symbol: &[u8]) -> String {
    text::plain(demangle(symbol).as_ref().map_or(symbol, String::as_bytes))
}

fn demangle(symbol: &[u8]) -> Option<String> {
    // Without the prefix, a plain name such as `f` would be read as a type.
    if !symbol.starts_with(b"_Z") {
        return None;
    }
    let parsing = ParseOptions::default().recursion_limit(MAX_DEPTH);
    let parsed = Symbol::new_with_options(symbol, &parsing).ok()?;
    let mut name = Bounded(String::new());
    let printing = DemangleOptions::new().no_return_type().recursion_limit(MAX_DEPTH);
    parsed.structured_demangle(&mut name, &printing).ok()?;
    Some(name.0)
}

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_LEN {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mangled_names_change() {
        assert_eq!(demangle(b"_Z5triadIdEvPT_m").unwrap(), "triad<double>(double*, unsigned long)");
        assert_eq!(demangle(b"f"), None);
        assert_eq!(demangle(b"_Z5tri"), None);
    }

    #[test]
    fn a_name_that_doubles_at_each_step_stays_mangled() {
        let doubling = |steps: &str| {
            let pairs = steps.chars().map(|step| format!("S_IS{step}_S{step}_E"));
            format!("_Z1f1pIiiE{}", pairs.collect::<String>())
        };
        let two_steps = demangle(doubling("01").as_bytes()).unwrap();
        assert_eq!(two_steps.matches("int").count(), 2 + 4 + 8);
        assert_eq!(demangle(doubling("0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ").as_bytes()), None);
    }
}
