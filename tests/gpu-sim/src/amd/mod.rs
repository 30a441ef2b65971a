//! The configuration of an AMD machine, read from the environment.

pub mod topology;

use std::env;
use std::time::Duration;

use crate::settings::{Lookup, number};

#[derive(Debug)]
pub struct Chip {
    pub name: &'static str,
    /// The name as a number: the kernel driver's `gfx_target_version`.
    pub version: u32,
    pub pci_id: u32,
    /// As `amdgpu_drm.h` numbers it.
    pub family: u32,
    pub wavefront: u32,
    pub can_use_xnack: bool,
}

const CHIPS: [Chip; 2] = [
    Chip {
        name: "gfx90a",
        version: 90010,
        pci_id: 0x740f,
        family: 141,
        wavefront: 64,
        can_use_xnack: true,
    },
    Chip {
        name: "gfx1030",
        version: 100300,
        pci_id: 0x73bf,
        family: 143,
        wavefront: 32,
        can_use_xnack: false,
    },
];

#[derive(Debug)]
pub struct Platform {
    pub chip: &'static Chip,
    pub apu: bool,
    /// Whether the CPU can touch device memory.
    pub large_bar: bool,
    /// Without SVM, the GPU sees registered host memory at an address other than the CPU's.
    pub has_svm: bool,
    /// Whether the driver restores the queues even if an SVM range is not readable, as it does since
    /// August 2025.
    pub skips_unreadable_ranges: bool,
    /// How late a high-priority queue, such as the agent's, starts its first work.
    pub stall: Duration,
}

impl Platform {
    /// The error is a message that names the bad variable.
    pub fn from_env() -> Result<Self, String> {
        Self::read(&|name| env::var_os(name))
    }

    pub fn read(variables: Lookup) -> Result<Self, String> {
        let flag = |name| number(variables, name, 0, 0..=1).map(|value| value == 1);
        let chip = variables("GPU_SIM_CHIP").map_or(Ok(&CHIPS[0]), |name| {
            let known = CHIPS.each_ref().map(|chip| chip.name).join(" or ");
            let chip = CHIPS.iter().find(|chip| chip.name == name);
            chip.ok_or_else(|| format!("GPU_SIM_CHIP is {name:?}; use {known}"))
        })?;
        let apu = flag("GPU_SIM_APU")?;
        Ok(Self {
            chip,
            apu,
            large_bar: apu || flag("GPU_SIM_LARGE_BAR")?,
            has_svm: number(variables, "GPU_SIM_SVM", 1, 0..=1)? == 1,
            skips_unreadable_ranges: flag("GPU_SIM_SKIP_UNREADABLE")?,
            stall: Duration::from_millis(number(variables, "GPU_SIM_STALL_MS", 0, 0..=60_000)?),
        })
    }
}
