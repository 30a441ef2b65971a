//! The JSON lines that the simulator and the agent write at exit, one for each process.

use std::path::Path;
use std::{fmt, fs, io};

use anyhow::{Context, Result};
use serde_json::Value;

pub struct Counters {
    pub lines: Vec<Value>,
}

impl Counters {
    /// A file that does not exist has no lines.
    pub fn read(path: &Path) -> Result<Self> {
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            result => result.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let parse = |line| serde_json::from_str(line).with_context(|| format!("not JSON: {line}"));
        Ok(Self { lines: text.lines().map(parse).collect::<Result<_>>()? })
    }

    /// The sum over all processes, if any of them reported this counter.
    pub fn find(&self, name: &str) -> Option<u64> {
        self.lines.iter().filter_map(|line| line[name].as_u64()).reduce(|sum, value| sum + value)
    }

    #[track_caller]
    pub fn get(&self, name: &str) -> u64 {
        self.find(name).unwrap_or_else(|| panic!("no process reported `{name}`: {self}"))
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Value::from(self.lines.as_slice()).fmt(f)
    }
}
