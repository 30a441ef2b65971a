//! Allocating memory from pools, lending the program's own to the GPU, and asking what is where.

use gpu_sim::Kind;

use crate::abi::{In, Out, Pointer};
use crate::agent::Agent;
use crate::pool::{COARSE_GRAINED, FINE_GRAINED, Pool};
use crate::process::{machine, not_simulated, platform};
use crate::status::{Error, Result, Status};

/// Poisoned memory on `agent`, which is a GPU.
pub fn allocate_on_device(agent: Agent, len: u64) -> Result<u64> {
    let (machine, owner) = (machine(), agent.owner());
    let memory = machine.devices[owner.device].allocate(len)?;
    Ok(match platform().large_bar {
        true => machine.space.place_in_view(memory, owner),
        false => machine.space.place(memory, owner),
    }?)
}

pub extern "C" fn allocate(pool: Pool, len: u64, _flags: u32, out: Out<u64>) -> Status {
    out.set(match pool.agent() {
        Agent::CPU => machine().space.allocate_host(Kind::Pinned, len, Agent::CPU.owner())?,
        gpu => allocate_on_device(gpu, len)?,
    })
}

pub extern "C" fn free(address: u64) -> Status {
    Ok(machine().space.remove(address, &[Kind::Device, Kind::Pinned])?)
}

pub extern "C" fn allow_access(
    count: u32,
    agents: In<Agent>,
    _flags: In<u32>,
    address: u64,
) -> Status {
    let region = machine().space.find(address).ok_or(Error::INVALID_ARGUMENT)?;
    for device in agents.elements(count as usize).into_iter().filter_map(Agent::device) {
        region.set_access(device, true);
    }
    Ok(())
}

pub extern "C" fn lock(
    start: Pointer,
    len: u64,
    _agents: In<Agent>,
    _count: i32,
    _pool: Pool,
    _flags: u32,
    out: Out<u64>,
) -> Status {
    out.set(machine().space.lend(start.on_cpu(), len, platform().registers_elsewhere)?)
}

pub extern "C" fn unlock(start: Pointer) -> Status {
    machine().space.take_back(start.on_cpu());
    Ok(())
}

/// The part of `hsa_amd_pointer_info_t` that every version has.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PointerInfo {
    size: u32,
    kind: u32,
    gpu_start: u64,
    cpu_start: u64,
    len: u64,
    user_data: u64,
    owner: Agent,
}

const UNKNOWN: u32 = 0;
const ALLOCATED: u32 = 1;
const LOCKED: u32 = 2;

pub extern "C" fn pointer_info(
    address: u64,
    out: Out<PointerInfo>,
    _allocator: usize,
    agent_count: Out<u32>,
) -> Status {
    if agent_count.is_wanted() {
        not_simulated("listing the agents that can reach a pointer");
    }
    let size = out.input().get().size;
    let unknown = PointerInfo {
        size,
        kind: UNKNOWN,
        gpu_start: 0,
        cpu_start: 0,
        len: 0,
        user_data: 0,
        owner: Agent::NONE,
    };
    let region = machine().space.find(address);
    let Some(region) = region.filter(|r| !matches!(r.kind, Kind::Managed | Kind::Pageable)) else {
        return out.set(unknown);
    };
    if size as usize > size_of::<PointerInfo>() {
        let flags = if region.home().is_some() { COARSE_GRAINED } else { FINE_GRAINED };
        out.element(1).cast().set(flags)?;
    }
    let hidden = region.home().is_some() && !platform().large_bar;
    out.set(PointerInfo {
        kind: if region.kind == Kind::Registered { LOCKED } else { ALLOCATED },
        gpu_start: region.start,
        cpu_start: if hidden { 0 } else { region.bytes_at(region.start).get() },
        len: region.len,
        owner: region.home().map_or(Agent::CPU, Agent::gpu),
        ..unknown
    })
}
