//! The shape of the simulated machine, read from the environment.

use std::env;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Settings {
    pub devices: usize,
    /// Bytes of memory on each device.
    pub memory: u64,
    /// The longest that work is held back after it is queued.
    pub lag: Duration,
    /// The file to which the process appends its counters at exit.
    pub counters: Option<PathBuf>,
}

impl Settings {
    /// The error is a message that names the bad variable.
    pub fn from_env() -> Result<Self, String> {
        Ok(Self {
            devices: number("GPU_SIM_DEVICES", 1, 1..=8)? as usize,
            memory: number("GPU_SIM_MEMORY_MIB", 4096, 1..=1 << 20)? << 20,
            lag: Duration::from_micros(number("GPU_SIM_LAG_US", 1000, 0..=1_000_000)?),
            counters: env::var_os("GPU_SIM_COUNTERS").map(PathBuf::from),
        })
    }
}

fn number(variable: &str, default: u64, allowed: RangeInclusive<u64>) -> Result<u64, String> {
    let Some(text) = env::var_os(variable) else { return Ok(default) };
    let value = text.to_str().and_then(|text| text.parse().ok());
    value.filter(|value| allowed.contains(value)).ok_or_else(|| {
        let (least, most) = allowed.into_inner();
        format!("{variable} is {text:?}; use a number from {least} to {most}")
    })
}
