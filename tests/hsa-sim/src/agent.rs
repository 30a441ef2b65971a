//! HSA's agents, which are processors: one CPU and the GPUs, with their attributes and ISA.

use std::sync::atomic::AtomicU32;

use gpu_sim::amd::{COMPUTE_UNITS, SIMDS_PER_UNIT};
use gpu_sim::{DEVICE_NAME, Owner};

use crate::abi::{Answer, UserData, Visitor};
use crate::process::{machine, not_simulated, platform};
use crate::status::Status;
use crate::system::TICKS_PER_SECOND;

const NAME: u32 = 0;
const PROFILE: u32 = 4;
const WAVEFRONT_SIZE: u32 = 6;
const WORKGROUP_MAX_DIM: u32 = 7;
const WORKGROUP_MAX_SIZE: u32 = 8;
const QUEUE_MAX_SIZE: u32 = 14;
const DEVICE_TYPE: u32 = 17;
const CACHE_SIZE: u32 = 18;
const EXTENSIONS: u32 = 20;
const VERSION_MAJOR: u32 = 21;
const VERSION_MINOR: u32 = 22;
const IMAGE_1D_SIZE: u32 = 0x3000;
const IMAGE_1D_ARRAY_SIZE: u32 = 0x3001;
const IMAGE_1D_BUFFER_SIZE: u32 = 0x3002;
const IMAGE_2D_SIZE: u32 = 0x3003;
const IMAGE_2D_ARRAY_SIZE: u32 = 0x3004;
const IMAGE_3D_SIZE: u32 = 0x3007;
const IMAGE_LAYERS: u32 = 0x3008;
const SAMPLERS: u32 = 0x300b;
const CHIP_ID: u32 = 0xa000;
const CACHELINE_SIZE: u32 = 0xa001;
const COMPUTE_UNIT_COUNT: u32 = 0xa002;
const MAX_CLOCK_FREQUENCY: u32 = 0xa003;
const DRIVER_NODE_ID: u32 = 0xa004;
const PCI_LOCATION: u32 = 0xa006;
const MEMORY_WIDTH: u32 = 0xa007;
const MEMORY_MAX_FREQUENCY: u32 = 0xa008;
const PRODUCT_NAME: u32 = 0xa009;
const MAX_WAVES_PER_CU: u32 = 0xa00a;
const SIMDS_PER_CU: u32 = 0xa00b;
const HDP_FLUSH: u32 = 0xa00e;
const PCI_DOMAIN: u32 = 0xa00f;
const COOPERATIVE_QUEUES: u32 = 0xa010;
const UUID: u32 = 0xa011;
const ASIC_REVISION: u32 = 0xa012;
const SVM_DIRECT_HOST_ACCESS: u32 = 0xa013;
const COOPERATIVE_UNIT_COUNT: u32 = 0xa014;
const MEMORY_AVAILABLE: u32 = 0xa015;
const TIMESTAMP_FREQUENCY: u32 = 0xa016;
const SDMA_ENGINES: u32 = 0xa10a;
const MEMORY_PROPERTIES: u32 = 0xa114;

/// The bit of `EXTENSIONS` for images.
const HAS_IMAGES: u128 = 1 << 1;
const IMAGE_EDGE: u32 = 16384;

/// The bit of `MEMORY_PROPERTIES` that marks an APU.
const IS_APU: u64 = 1 << 1;

const ISA_NAME_LENGTH: u32 = 0;
const ISA_NAME: u32 = 1;

/// A node's number plus one, because a handle of 0 means no agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Agent(u64);

impl Agent {
    pub const NONE: Self = Self(0);
    pub const CPU: Self = Self(1);

    pub fn gpu(device: usize) -> Self {
        Self(device as u64 + 2)
    }

    pub fn from_handle(handle: u64) -> Self {
        Self(handle)
    }

    pub fn handle(self) -> u64 {
        self.0
    }

    pub fn node(self) -> u32 {
        self.0 as u32 - 1
    }

    /// `None` for the CPU.
    pub fn device(self) -> Option<usize> {
        (self.0 as usize).checked_sub(2)
    }

    /// HSA has no contexts, so memory belongs to a device alone.
    pub fn owner(self) -> Owner {
        Owner { context: 0, device: self.device().unwrap_or(0) }
    }
}

pub extern "C" fn iterate(visit: Visitor<Agent>, data: UserData) -> Status {
    visit(Agent::CPU, data)?;
    (0..machine().devices.len()).try_for_each(|device| visit(Agent::gpu(device), data))
}

pub extern "C" fn info(agent: Agent, attribute: u32, answer: Answer) -> Status {
    /// HIP writes to these to flush a cache that the simulator does not have.
    static FLUSH_REGISTERS: [AtomicU32; 2] = [const { AtomicU32::new(0) }; 2];

    let platform = platform();
    match attribute {
        DEVICE_TYPE => answer.set(u32::from(agent.device().is_some())),
        NAME => answer.set_bytes(format!("{}\0", platform.chip.name).as_bytes()),
        PRODUCT_NAME => answer.set_bytes(format!("{DEVICE_NAME}\0").as_bytes()),
        UUID => answer.set_bytes(format!("GPU-{:016x}\0", agent.node()).as_bytes()),
        CHIP_ID => answer.set(platform.chip.pci_id),
        DRIVER_NODE_ID => answer.set(agent.node()),
        PCI_LOCATION => answer.set(agent.node() << 8),
        PROFILE | PCI_DOMAIN | ASIC_REVISION => answer.set(0_u32),
        VERSION_MAJOR | VERSION_MINOR => answer.set(1_u16),

        // HIP takes the alignment of a pitched allocation from that of an image.
        EXTENSIONS => answer.set([HAS_IMAGES, 0, 0, 0, 0, 0, 0, 0]),
        IMAGE_1D_SIZE | IMAGE_1D_ARRAY_SIZE | IMAGE_1D_BUFFER_SIZE => answer.set(IMAGE_EDGE),
        IMAGE_2D_SIZE | IMAGE_2D_ARRAY_SIZE => answer.set([IMAGE_EDGE; 2]),
        IMAGE_3D_SIZE => answer.set([IMAGE_EDGE; 3]),
        IMAGE_LAYERS..=SAMPLERS => answer.set(64_u32),

        MEMORY_PROPERTIES => answer.set(if platform.apu { IS_APU } else { 0 }),
        SVM_DIRECT_HOST_ACCESS => answer.set(platform.apu),
        MEMORY_AVAILABLE => answer.set(machine().devices[agent.owner().device].free_bytes()),
        MEMORY_WIDTH => answer.set(4096_u32),
        CACHE_SIZE => answer.set([16_u32 << 10, 8 << 20, 0, 0]),
        CACHELINE_SIZE => answer.set(64_u32),
        HDP_FLUSH => answer.set(FLUSH_REGISTERS.each_ref().map(AtomicU32::as_ptr)),
        SDMA_ENGINES => answer.set(2_u32),

        COMPUTE_UNIT_COUNT | COOPERATIVE_UNIT_COUNT => answer.set(COMPUTE_UNITS),
        SIMDS_PER_CU => answer.set(SIMDS_PER_UNIT),
        MAX_WAVES_PER_CU => answer.set(32_u32),
        WAVEFRONT_SIZE => answer.set(platform.chip.wavefront),
        WORKGROUP_MAX_DIM => answer.set([1024_u16; 3]),
        WORKGROUP_MAX_SIZE => answer.set(1024_u32),
        QUEUE_MAX_SIZE => answer.set(4096_u32),
        COOPERATIVE_QUEUES => answer.set(true),
        MAX_CLOCK_FREQUENCY | MEMORY_MAX_FREQUENCY => answer.set(1600_u32),
        TIMESTAMP_FREQUENCY => answer.set(TICKS_PER_SECOND),
        _ => not_simulated(format_args!("agent attribute {attribute:#x}")),
    }
}

/// Every GPU has the same one instruction set, so the agent serves as its handle.
pub extern "C" fn iterate_isas(agent: Agent, visit: Visitor<Agent>, data: UserData) -> Status {
    visit(agent, data)
}

pub extern "C" fn isa_info(_isa: Agent, attribute: u32, answer: Answer) -> Status {
    let name = format!("amdgcn-amd-amdhsa--{}\0", platform().target());
    match attribute {
        ISA_NAME_LENGTH => answer.set(name.len() as u32),
        ISA_NAME => answer.set_bytes(name.as_bytes()),
        _ => not_simulated(format_args!("ISA attribute {attribute:#x}")),
    }
}
