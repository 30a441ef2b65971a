//! The checks that come before a call: see [`Check`].
//!
//! The library must not fault on a protected page: it may hold a lock that the fault handler needs,
//! or pass the pointer to a system call. So what its host pointers name stays accessible for the call.

use utpx_common::api::{Check, MAX_VALUE_LEN};
use utpx_mirror::addr::HostAddr;
use utpx_mirror::{Access, Reason};

use crate::hook::nested::GuardedCall;
use crate::log::log_once;
use crate::runtime::access::{self, Hold};
use crate::runtime::ffi::{Code, INVALID_VALUE};
use crate::runtime::{MirrorEngine, Runtime};

/// A length that covers the rest of the allocation, beyond which no hold reaches.
const REST: u64 = u64::MAX;

pub fn is_needed(runtime: &Runtime, call: GuardedCall) -> bool {
    call.checks().any(|(check, addresses)| {
        check == Check::Demote || mirrored(runtime, addresses).next().is_some()
    })
}

pub fn run(runtime: &Runtime, call: GuardedCall, proceed: &dyn Fn() -> Code) -> Code {
    let mut holds = Vec::new();
    let checked = call.checks().try_for_each(|(check, addresses)| {
        apply(runtime, call.name(), check, mirrored(runtime, addresses), &mut holds)
    });
    checked.map_or_else(|code| runtime.fail_with(code), |()| proceed())
}

/// Those of the addresses that are in the arena. Without an arena, none is read.
fn mirrored(
    runtime: &Runtime,
    addresses: impl Iterator<Item = u64>,
) -> impl Iterator<Item = HostAddr> {
    let in_arena = |engine: &'static MirrorEngine| {
        addresses.filter_map(move |address| engine.in_arena(address))
    };
    runtime.engine.get().map(in_arena).into_iter().flatten()
}

fn apply(
    runtime: &Runtime,
    function: &'static str,
    check: Check,
    mut mirrored: impl Iterator<Item = HostAddr>,
    holds: &mut Vec<Hold>,
) -> Result<(), Code> {
    let (len, access) = match check {
        Check::In(_) => (MAX_VALUE_LEN, Access::Read),
        Check::Out(_) => (MAX_VALUE_LEN, Access::Write),
        Check::InArray(_) | Check::Inner(..) => (REST, Access::Read),
        Check::OutArray(_) | Check::Each(..) => (REST, Access::Write),
        Check::Refuse(_) if mirrored.next().is_none() => return Ok(()),
        Check::Refuse(_) => {
            log_once!(
                Warn,
                "{function} fails with an invalid value, since it was given managed memory: give \
                 it memory that is not managed"
            );
            return Err(INVALID_VALUE);
        }
        Check::Demote => return runtime.engine.disable(|| Reason::Unsupported(function)),
    };
    for start in mirrored {
        holds.push(access::hold(start.0, Some(len), access)?);
    }
    Ok(())
}
