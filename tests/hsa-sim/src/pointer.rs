//! What kind of memory a pointer is in, and where each side sees that memory.

use gpu_sim::Kind;

use crate::abi::Out;
use crate::agent::Agent;
use crate::memory;
use crate::pool::{COARSE_GRAINED, FINE_GRAINED};
use crate::process::{machine, not_simulated, platform};
use crate::status::Status;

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

pub extern "C" fn info(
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
    let region = machine().space.find(address).filter(|it| !memory::is_cached(it.start));
    let Some(region) = region.filter(|r| !matches!(r.kind, Kind::Managed | Kind::Pageable)) else {
        return out.set(unknown);
    };
    if size as usize > size_of::<PointerInfo>() {
        let flags = if region.device().is_some() { COARSE_GRAINED } else { FINE_GRAINED };
        out.element(1).cast().set(flags)?;
    }
    let hidden = region.device().is_some() && !platform().large_bar;
    out.set(PointerInfo {
        kind: if region.kind == Kind::Registered { LOCKED } else { ALLOCATED },
        gpu_start: region.start,
        cpu_start: if hidden { 0 } else { region.bytes_at(region.start).get() },
        len: region.len,
        owner: region.device().map_or(Agent::CPU, Agent::gpu),
        ..unknown
    })
}
