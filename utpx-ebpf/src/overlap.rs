//! How a call relates to the one that its thread has pending.

use crate::event::{Pending, Spec};
use crate::sys::{self, Registers};

/// A library calls its own functions from no further down the stack than this.
const MAX_NESTING: u64 = 32 << 10;
/// A call overwrites at least this much of the stack below it, so nothing there is in use.
const MIN_FRAMES: u64 = 4 << 10;

#[derive(PartialEq, Eq)]
pub enum Overlap {
    /// The pending call is over: it was a forwarder's, or was left by `longjmp`.
    None,
    /// The pending call made this one.
    Nested,
    /// The thread switched stacks inside the pending call.
    OtherStack,
}

/// Without `can_decline`, the two cases of a call that is far away are not told apart.
#[inline(always)]
pub fn of(pending: &Pending, registers: &Registers, spec: &Spec, can_decline: bool) -> Overlap {
    let stack = registers.stack();
    let is_near = stack + MAX_NESTING >= pending.stack && stack <= pending.stack + MIN_FRAMES;
    if pending.forwarder != 0 {
        let is_passed_on = is_near
            && stack <= pending.stack
            && registers.instruction() != pending.forwarder
            && (pending.symbol == registers.symbol().into() || spec.has(Spec::LAUNCH))
            && pending.args[0] == registers.args()[0]
            && sys::read_u64(pending.stack) == Some(pending.return_address);
        if is_passed_on { Overlap::Nested } else { Overlap::None }
    } else if !is_running(pending) || (pending.depth != 0 && stack == pending.stack) {
        Overlap::None
    } else if can_decline && !is_near {
        Overlap::OtherStack
    } else if stack <= pending.stack {
        Overlap::Nested
    } else {
        Overlap::None
    }
}

/// Whether the kernel has sent a thread on another stack to where `call` returns.
#[inline(always)]
pub fn is_misdirected(call: &Pending, registers: &Registers) -> bool {
    let stack = registers.stack();
    registers.instruction() == call.return_address
        && (stack > call.stack || stack + MAX_NESTING < call.stack)
        && is_running(call)
}

/// While a call with a return probe runs, its return address is the kernel's trampoline, which
/// starts a page. That of a call that is probed inside its frame stays as it is.
#[inline(always)]
pub fn is_running(call: &Pending) -> bool {
    sys::read_u64(call.stack).is_some_and(|to| match call.depth {
        0 => to != 0 && to.is_multiple_of(4096),
        _ => to == call.return_address,
    })
}
