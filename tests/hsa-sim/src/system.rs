//! System-wide queries: the clock, features and extensions.

use std::sync::LazyLock;
use std::time::Instant;

use crate::abi::{Answer, Out};
use crate::agent::Agent;
use crate::process::{machine, not_simulated, platform};
use crate::status::{Error, Status};

pub const TICKS_PER_SECOND: u64 = 1_000_000_000;

const TIMESTAMP: u32 = 2;
const TIMESTAMP_FREQUENCY: u32 = 3;
const SVM_SUPPORTED: u32 = 0x201;
const SVM_ACCESSIBLE_BY_DEFAULT: u32 = 0x202;
const VIRTUAL_MEMORY_API_SUPPORTED: u32 = 0x205;

const LOADER_EXTENSION: u16 = 0x201;

/// The clock, in ticks.
pub fn now() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    // HIP takes 0 for "no time yet".
    START.elapsed().as_nanos() as u64 + 1
}

pub extern "C" fn info(attribute: u32, answer: Answer) -> Status {
    match attribute {
        TIMESTAMP => answer.set(now()),
        TIMESTAMP_FREQUENCY => answer.set(TICKS_PER_SECOND),
        SVM_SUPPORTED => answer.set(true),
        SVM_ACCESSIBLE_BY_DEFAULT => answer.set(platform().xnack),
        VIRTUAL_MEMORY_API_SUPPORTED => answer.set(false),
        _ => not_simulated(format_args!("system attribute {attribute:#x}")),
    }
}

/// No optional extension is supported.
pub extern "C" fn has_extension(_id: u16, _major: u16, _minor: u16, out: Out<bool>) -> Status {
    out.set(false)
}

pub extern "C" fn agent_has_extension(
    id: u16,
    _agent: Agent,
    major: u16,
    minor: u16,
    out: Out<bool>,
) -> Status {
    has_extension(id, major, minor, out)
}

type HostAddress = extern "C" fn(u64, Out<u64>) -> Status;

/// Fills in the loader's first function, which is the only one that HIP calls.
pub extern "C" fn extension_table(
    id: u16,
    _major: u16,
    size: usize,
    table: Out<Option<HostAddress>>,
) -> Status {
    if id != LOADER_EXTENSION {
        not_simulated(format_args!("extension {id:#x}"));
    }
    (0..size / size_of::<HostAddress>())
        .try_for_each(|index| table.element(index).set((index == 0).then_some(host_address)))
}

/// Where the CPU can read a loaded code object.
extern "C" fn host_address(address: u64, out: Out<u64>) -> Status {
    let region = machine().space.find(address).ok_or(Error::INVALID_ARGUMENT)?;
    out.set(region.bytes_at(address).get())
}
