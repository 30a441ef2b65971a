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

/// What [`Topology`] lacks. That is part of the header, which every earlier release must still read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopologyDetails {
    /// The xGMI hive of each of [`Topology::gpus`], or zero for none.
    pub hives: Vec<u64>,
    /// The driver was loaded without `noretry`, so each chip has its own default.
    pub has_default_retries: bool,
}

/// KFD's counters for one process, summed over its GPUs. They cover all its shared virtual memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageCounts {
    /// GPU page faults that were retried, which takes XNACK.
    pub faults: u64,
    /// Pages that migrated to a GPU's memory, by a fault or a prefetch.
    pub pages_in: u64,
    /// Pages that migrated back. One that is freed on the GPU is not counted.
    pub pages_out: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Paging {
    pub time: u64,
    /// The process's launch count, which was read first.
    pub launches: u64,
    pub counts: PageCounts,
}
