//! The machine's GPUs.

use serde::{Deserialize, Serialize};

use super::Raw;

/// A GPU that a process can use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// As `nvidia-smi` numbers it, or in the order of AMD's topology.
    pub index: u32,
    pub uuid: Option<Raw>,
}

/// The machine's AMD GPUs, as the kernel's compute driver (KFD) lists them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    /// In the order in which the runtime numbers them. Never empty.
    pub gpus: Vec<AmdGpu>,
    /// Whether the driver was loaded with `noretry=0`, so that GPUs retry after a page fault.
    pub retries: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AmdGpu {
    /// Major, minor and stepping, in two decimal digits each: 90010 is gfx90a.
    pub version: u64,
    pub pci_id: u64,
    /// Whether its node has CPU cores too.
    pub shares_node: bool,
    /// Whether the kernel can move pages between it and the host.
    pub has_svm: bool,
}
