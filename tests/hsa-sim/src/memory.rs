//! Allocating memory from pools, and registering the program's own with the GPU.

use std::sync::Mutex;

use gpu_sim::{Kind, lock as locked};

use crate::abi::{In, Out, Pointer};
use crate::agent::Agent;
use crate::pool::Pool;
use crate::process::{machine, platform};
use crate::status::{Error, Result, Status};

/// As in AMD's runtime, a freed device block of up to this size stays mapped, and is reused.
const MAX_CACHED: u64 = 2 << 20;

/// The device, the length and the address of each such block.
static CACHED: Mutex<Vec<(usize, u64, u64)>> = Mutex::new(Vec::new());

pub fn is_cached(address: u64) -> bool {
    locked(&CACHED).iter().any(|block| block.2 == address)
}

/// Poisoned memory on `agent`, which is a GPU.
pub fn allocate_on_device(agent: Agent, len: u64) -> Result<u64> {
    let (machine, owner) = (machine(), agent.owner());
    let memory = machine.devices[owner.device].allocate(len)?;
    Ok(match platform().large_bar {
        true => machine.space.place_host_visible(memory, owner),
        false => machine.space.place(memory, owner),
    }?)
}

pub extern "C" fn allocate(pool: Pool, len: u64, _flags: u32, out: Out<u64>) -> Status {
    out.set(match pool.agent() {
        Agent::CPU => machine().space.allocate_host(Kind::Pinned, len, Agent::CPU.owner())?,
        gpu => allocate_or_reuse(gpu, len)?,
    })
}

fn allocate_or_reuse(gpu: Agent, len: u64) -> Result<u64> {
    let mut cached = locked(&CACHED);
    if let Some(index) = cached.iter().position(|it| (it.0, it.1) == (gpu.owner().device, len)) {
        return Ok(cached.swap_remove(index).2);
    }
    allocate_on_device(gpu, len).or_else(|_| {
        cached.drain(..).try_for_each(|(.., address)| release(address))?;
        allocate_on_device(gpu, len)
    })
}

pub extern "C" fn free(address: u64) -> Status {
    let small =
        machine().space.find(address).filter(|it| it.start == address && it.len <= MAX_CACHED);
    match small.and_then(|region| Some((region.device()?, region.len, address))) {
        Some(block) => {
            locked(&CACHED).push(block);
            Ok(())
        }
        None => release(address),
    }
}

fn release(address: u64) -> Status {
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
    out.set(machine().space.share(start.on_cpu(), len, platform().registers_elsewhere)?)
}

pub extern "C" fn unlock(start: Pointer) -> Status {
    machine().space.unshare(start.on_cpu());
    Ok(())
}
