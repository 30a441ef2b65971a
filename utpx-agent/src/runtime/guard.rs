//! The checks that come before a call: see [`Check`].
//!
//! The library must not fault on a closed block: it may hold a lock that serving the fault needs,
//! or pass the pointer to a system call. So what its host pointers name stays open for the call.

use utpx_common::api::{Check, Guard, MAX_VALUE_LEN};

use super::Runtime;
use super::ffi::{Code, INVALID_VALUE};
use crate::access::{self, Hold};
use crate::hook::Words;
use crate::log::log_once;
use crate::mirror::{Access, Reason};

/// A length that takes in the rest of the allocation, past which no hold reaches.
const REST: u64 = u64::MAX;

pub fn applies(runtime: &Runtime, check: Check, words: &Words) -> bool {
    check.arg().is_none_or(|arg| {
        runtime.session().is_some_and(|it| it.in_arena(words[usize::from(arg)]).is_some())
    })
}

pub fn run(runtime: &Runtime, guard: &Guard, words: &Words, proceed: &dyn Fn() -> Code) -> Code {
    let holds = (guard.checks.iter().filter(|check| applies(runtime, **check, words)))
        .filter_map(|check| apply(runtime, guard.name, *check, words).transpose())
        .collect::<Result<Vec<_>, _>>();
    match holds {
        Ok(_holds) => proceed(),
        Err(code) => runtime.fail_with(code),
    }
}

fn apply(
    runtime: &Runtime,
    function: &'static str,
    check: Check,
    words: &Words,
) -> Result<Option<Hold>, Code> {
    let (arg, len, access) = match check {
        Check::In(arg) => (arg, MAX_VALUE_LEN, Access::Read),
        Check::Out(arg) => (arg, MAX_VALUE_LEN, Access::Write),
        Check::InArray(arg) => (arg, REST, Access::Read),
        Check::OutArray(arg) => (arg, REST, Access::Write),
        Check::Refuse(_) => {
            log_once!(
                Warn,
                "{function} fails with an invalid value, since it was given managed memory: give \
                 it memory that is not managed"
            );
            return Err(INVALID_VALUE);
        }
        Check::Demote => {
            return runtime.stand_down(|| Reason::Unsupported(function)).map(|()| None);
        }
    };
    access::hold(words[usize::from(arg)], Some(len), access).map(Some)
}
