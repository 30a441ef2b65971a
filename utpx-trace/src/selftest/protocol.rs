//! What passes between the self-test and a worker: a [`Request`] on its standard input, and
//! [`Event`]s among whatever else is printed on its standard error. Both are JSON.

use std::ffi::CStr;

use serde::{Deserialize, Serialize};

use super::setup::Vendor;

/// The hidden subcommand that is a worker.
pub const WORKER_VERB: &str = "selftest-worker";

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub parent: u32,
    pub vendor: Vendor,
    pub has_agent: bool,
    pub task: Task,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Sends `NoDevice`, or else `Device` and `Compiled`. The worker then stays until it is killed:
    /// a GPU that no process has open can take seconds to start again.
    Probe,
    /// Sends `Ready`, and then one event for each case, up to the first that fails.
    Run { image: Vec<u8>, cases: Vec<String> },
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    NoDevice { why: String },
    Device(Device),
    Compiled { image: Vec<u8> },
    Ready {},
    Passed { counters: Option<Counters>, bandwidth: Option<Bandwidth> },
    Skipped { why: String },
    Failed { why: String },
}

#[derive(Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub architecture: Option<String>,
    pub memory_bytes: u64,
    /// How many devices the library sees. This is the first.
    pub count: u32,
    /// Of CUDA or HIP.
    pub api_version: [u32; 2],
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Bandwidth {
    pub array_bytes: u64,
    pub gb_per_second: f64,
}

/// Some of the agent's counters.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Counters {
    pub mirrored: u64,
    pub demoted: u64,
    pub bytes_up: u64,
    pub bytes_down: u64,
    pub rewritten: u64,
}

impl Counters {
    pub fn from_fn(get: impl Fn(&CStr) -> u64) -> Self {
        Self {
            mirrored: get(c"mirrored"),
            demoted: get(c"demoted"),
            bytes_up: get(c"bytes_up"),
            bytes_down: get(c"bytes_down"),
            rewritten: get(c"rewritten"),
        }
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            mirrored: self.mirrored - earlier.mirrored,
            demoted: self.demoted - earlier.demoted,
            bytes_up: self.bytes_up - earlier.bytes_up,
            bytes_down: self.bytes_down - earlier.bytes_down,
            rewritten: self.rewritten - earlier.rewritten,
        }
    }
}

/// From the line that the agent appends to `UTPX_STATS_FILE` at exit.
#[derive(Deserialize)]
pub struct Stats {
    pub addressing: String,
    pub back_end: Option<String>,
    pub mirrored: u64,
    pub native: u64,
}
