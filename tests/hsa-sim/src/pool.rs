//! The memory pools that each agent has, and which agents can access them.

use crate::abi::{Answer, UserData, Visitor};
use crate::agent::Agent;
use crate::process::{machine, not_simulated, platform};
use crate::status::Status;

const SEGMENT: u32 = 0;
const GLOBAL_FLAGS: u32 = 1;
const SIZE: u32 = 2;
const GRANULE: u32 = 6;
const RECOMMENDED_GRANULE: u32 = 18;

const GLOBAL_SEGMENT: u32 = 0;
const GROUP_SEGMENT: u32 = 3;

const KERNEL_ARGUMENTS: u32 = 1;
pub const FINE_GRAINED: u32 = 2;
pub const COARSE_GRAINED: u32 = 4;

const ACCESS: u32 = 0;
const LINK_HOPS: u32 = 1;
const LINK: u32 = 2;

const NEVER_ALLOWED: u32 = 0;
const ALLOWED: u32 = 1;
const ALLOWED_ON_REQUEST: u32 = 2;

const HOST_BYTES: u64 = 64 << 30;
const GROUP_BYTES: u64 = 64 << 10;

/// Has the ABI of a 64-bit handle.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Pool {
    agent: u32,
    /// The global flags, or 0 for a workgroup's own memory.
    flags: u32,
}

impl Pool {
    pub fn agent(self) -> Agent {
        Agent::from_handle(self.agent.into())
    }
}

/// `hsa_amd_memory_pool_link_info_t`.
#[repr(C)]
struct Link {
    latency_and_bandwidth: [u32; 4],
    atomics_of_32_and_64_bits: [bool; 2],
    coherent: bool,
    kind: u32,
    numa_distance: u32,
}

const PCIE: Link = Link {
    latency_and_bandwidth: [0; 4],
    atomics_of_32_and_64_bits: [true; 2],
    coherent: false,
    kind: 2,
    numa_distance: 20,
};

pub extern "C" fn iterate(agent: Agent, visit: Visitor<Pool>, data: UserData) -> Status {
    let pools: &[u32] = match agent.device() {
        None => &[FINE_GRAINED, FINE_GRAINED | KERNEL_ARGUMENTS, COARSE_GRAINED],
        Some(_) => &[COARSE_GRAINED, FINE_GRAINED, 0],
    };
    pools.iter().try_for_each(|&flags| visit(Pool { agent: agent.handle() as u32, flags }, data))
}

pub extern "C" fn info(pool: Pool, attribute: u32, answer: Answer) -> Status {
    let (segment, size) = match (pool.flags, pool.agent().device()) {
        (0, _) => (GROUP_SEGMENT, GROUP_BYTES),
        (_, None) => (GLOBAL_SEGMENT, HOST_BYTES),
        (_, Some(_)) => (GLOBAL_SEGMENT, machine().settings.memory),
    };
    match attribute {
        SEGMENT => answer.set(segment),
        GLOBAL_FLAGS => answer.set(pool.flags),
        SIZE => answer.set(size),
        GRANULE | RECOMMENDED_GRANULE => answer.set(4096_usize),
        _ => not_simulated(format_args!("pool attribute {attribute:#x}")),
    }
}

pub extern "C" fn relation(agent: Agent, pool: Pool, attribute: u32, answer: Answer) -> Status {
    let own = agent == pool.agent();
    match attribute {
        ACCESS if own => answer.set(ALLOWED),
        // This is how HIP tells whether the card has a large BAR.
        ACCESS if agent == Agent::CPU && !platform().large_bar => answer.set(NEVER_ALLOWED),
        ACCESS => answer.set(ALLOWED_ON_REQUEST),
        LINK_HOPS => answer.set(u32::from(!own)),
        LINK => answer.set(PCIE),
        _ => not_simulated(format_args!("attribute {attribute:#x} of an agent's view of a pool")),
    }
}
