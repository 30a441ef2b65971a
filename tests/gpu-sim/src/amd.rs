//! The configuration of an AMD machine, read from the environment. The HSA library simulates it,
//! and the tests describe it as the kernel driver would.

use std::env;

use crate::settings::{Lookup, number};

pub const COMPUTE_UNITS: u32 = 64;
pub const SIMDS_PER_UNIT: u32 = 4;

#[derive(Debug)]
pub struct Chip {
    pub name: &'static str,
    /// The name as a number: the kernel driver's `gfx_target_version`.
    pub version: u32,
    pub pci_id: u32,
    pub wavefront: u32,
    pub can_use_xnack: bool,
}

const CHIPS: [Chip; 2] = [
    Chip { name: "gfx90a", version: 90010, pci_id: 0x740f, wavefront: 64, can_use_xnack: true },
    Chip { name: "gfx1030", version: 100300, pci_id: 0x73bf, wavefront: 32, can_use_xnack: false },
];

#[derive(Debug)]
pub struct Platform {
    pub chip: &'static Chip,
    /// Whether the GPU retries an access that faults.
    pub xnack: bool,
    pub apu: bool,
    /// Whether the CPU can touch device memory.
    pub large_bar: bool,
    /// Whether the GPU sees registered host memory at an address other than the CPU's.
    pub registers_elsewhere: bool,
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
            // As in ROCr, the variable is a request, which a chip without the feature ignores.
            xnack: chip.can_use_xnack && variables("HSA_XNACK").is_some_and(|value| value == "1"),
            apu,
            large_bar: apu || flag("GPU_SIM_LARGE_BAR")?,
            registers_elsewhere: flag("GPU_SIM_REGISTER_ELSEWHERE")?,
        })
    }

    /// The chip with its features, as a compiler's `--offload-arch` names it.
    pub fn target(&self) -> String {
        let features = match (self.chip.can_use_xnack, self.xnack) {
            (false, _) => "",
            (true, false) => ":sramecc+:xnack-",
            (true, true) => ":sramecc+:xnack+",
        };
        format!("{}{features}", self.chip.name)
    }

    /// Whether the GPU can use host memory that is not registered.
    pub fn reaches_pageable_memory(&self) -> bool {
        self.xnack || self.apu
    }
}
