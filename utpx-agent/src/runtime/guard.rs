//! The checks that come before a call: see [`Check`].
//!
//! The library must not fault on a closed block: it may hold a lock that serving the fault needs,
//! or pass the pointer to a system call. So what its host pointers name stays open for the call.

use utpx_common::api::{Check, Guard, MAX_VALUE_LEN};
use utpx_mirror::addr::HostAddr;
use utpx_mirror::{Access, Reason};

use super::Runtime;
use super::ffi::{Code, INVALID_VALUE};
use crate::hook::{Pointer, Words};
use crate::log::log_once;
use crate::runtime::access::{self, Hold};

/// A length that takes in the rest of the allocation, past which no hold reaches.
const REST: u64 = u64::MAX;
/// More than there are options or attributes.
const MAX_EACH: u32 = 256;

pub fn applies(runtime: &Runtime, check: Check, words: &Words) -> bool {
    check == Check::Demote || mirrored(runtime, check, words).next().is_some()
}

pub fn run(runtime: &Runtime, guard: &Guard, words: &Words, proceed: &dyn Fn() -> Code) -> Code {
    let mut holds = Vec::new();
    let apply = |check: &Check| apply(runtime, guard.name, *check, words, &mut holds);
    match guard.checks.iter().try_for_each(apply) {
        Ok(()) => proceed(),
        Err(code) => runtime.fail_with(code),
    }
}

/// The addresses that a check is about, as far as they are in the arena.
fn mirrored(runtime: &Runtime, check: Check, words: &Words) -> impl Iterator<Item = HostAddr> {
    let session = runtime.session();
    let pointer = session.and(check.arg()).and_then(|arg| Pointer::in_call(words, arg));
    let count = match check {
        Check::Each(_, count) => (words[usize::from(count)] as u32).min(MAX_EACH),
        _ => 1,
    };
    (0..count as usize).filter_map(move |index| {
        session?.in_arena(match check {
            Check::Inner(_, offset) => pointer?.offset(offset.into()).read(),
            Check::Each(..) => pointer?.element(index).read(),
            _ => pointer?.address().0,
        })
    })
}

fn apply(
    runtime: &Runtime,
    function: &'static str,
    check: Check,
    words: &Words,
    holds: &mut Vec<Hold>,
) -> Result<(), Code> {
    let (len, access) = match check {
        Check::In(_) => (MAX_VALUE_LEN, Access::Read),
        Check::Out(_) => (MAX_VALUE_LEN, Access::Write),
        Check::InArray(_) | Check::Inner(..) => (REST, Access::Read),
        Check::OutArray(_) | Check::Each(..) => (REST, Access::Write),
        Check::Refuse(_) if !applies(runtime, check, words) => return Ok(()),
        Check::Refuse(_) => {
            log_once!(
                Warn,
                "{function} fails with an invalid value, since it was given managed memory: give \
                 it memory that is not managed"
            );
            return Err(INVALID_VALUE);
        }
        Check::Demote => return runtime.stand_down(|| Reason::Unsupported(function)),
    };
    for start in mirrored(runtime, check, words) {
        holds.push(access::hold(start.0, Some(len), access)?);
    }
    Ok(())
}
