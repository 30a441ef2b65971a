//! Memory that the kernel uses during a call, or from then on.
//!
//! Where a system call on a closed page would fail with `EFAULT`, its buffers are held during the
//! call, and GPU work that needs them meanwhile demotes them. A stack is demoted at once: the
//! kernel delivers signals on it, and the agent itself would fault on it while closing pages.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::{ManuallyDrop, offset_of};

use utpx_mirror::addr::PAGE;

use super::entry::Call;
use super::memory;
use crate::boundary;
use crate::interpose::cleanup::finally;
use crate::runtime::access::{self, Access, Hold, Reason};

/// Room for any of libc's locks, and for a `timespec`.
const VALUE_LEN: u64 = 64;

/// A buffer, described by the positions of the arguments that define it.
#[derive(Clone, Copy)]
pub enum Buffer {
    Value(usize),
    Path(usize),
    /// An array, its count, and the size of an item.
    Items(usize, usize, u64),
    /// An array of `iovec`, and its count.
    Vector(usize, usize),
}

impl Buffer {
    /// The start and length of each range.
    fn ranges(self, args: [u64; 6]) -> impl Iterator<Item = (u64, u64)> {
        let (start, len) = match self {
            Buffer::Value(arg) => (args[arg], VALUE_LEN),
            Buffer::Path(arg) => (args[arg], libc::PATH_MAX as u64),
            Buffer::Items(arg, count, 1) => (args[arg], args[count]),
            Buffer::Items(arg, count, size) => (args[arg], u64::from(args[count] as u32) * size),
            Buffer::Vector(arg, count) => (args[arg], args[count].saturating_mul(16)),
        };
        let parts = if let Buffer::Vector(_, count) = self { args[count] } else { 0 };
        std::iter::once((start, len)).chain(memory::vector(start, parts))
    }
}

/// Makes the call with these buffers held, if it could fail on any of them.
pub fn with_holds(call: &Call, buffers: &[Buffer]) -> Option<u64> {
    if !access::fails_system_calls() {
        return None;
    }
    let ranges = || {
        let all = buffers.iter().flat_map(|buffer| buffer.ranges(call.args()));
        all.filter(|(start, len)| *len > 0 && access::may_be_closed(*start))
    };
    (ranges().next().is_some() && boundary::is_program())
        .then(|| holding(ranges, || call.forward()))
}

/// For a call whose signature is unknown: holds whatever these words may point to.
pub fn with_guessed_holds(call: &Call, words: &[u64]) -> Option<u64> {
    let pointers = || words.iter().enumerate().filter(|(_, word)| access::may_be_closed(**word));
    pointers().next().filter(|_| boundary::is_program())?;
    // A length often follows its pointer, and may exclude a header.
    let len =
        |index: usize| words.get(index + 1).filter(|len| **len < 1 << 32).map_or(0, |len| *len);
    let ranges = || pointers().map(|(index, word)| (*word, len(index) + 4 * PAGE));
    Some(holding(ranges, || call.forward()))
}

/// A range that cannot be held is left to the call, which then fails.
pub fn hold_all(ranges: impl Iterator<Item = (u64, u64)>, access: Access) -> Vec<Hold> {
    ranges.filter_map(|(start, len)| access::hold(start, Some(len), access).ok()).collect()
}

pub fn holding<R: Iterator<Item = (u64, u64)>>(
    ranges: impl FnOnce() -> R,
    body: impl FnOnce() -> u64,
) -> u64 {
    let holds = ManuallyDrop::new(Cell::new(boundary::enter(|| hold_all(ranges(), Access::Write))));
    finally(|| boundary::enter(|| drop(holds.take())), body)
}

pub fn make_context(call: &Call) -> Option<u64> {
    switch_context(call);
    demote_stack(call.args()[0].wrapping_add(offset_of!(libc::ucontext_t, uc_stack) as u64))
}

/// The kernel accesses a context's signal mask at each switch, and a switch may never return to
/// release a hold. Every context that is switched to has been the first argument of one of these
/// calls.
pub fn switch_context(call: &Call) -> Option<u64> {
    demote_if_closed(call.args()[0], Reason::Stack)
}

/// `clone` takes the top of the stack.
pub fn set_child_stack(call: &Call) -> Option<u64> {
    access::demote_or_warn(call.args()[1].wrapping_sub(1), 1, Reason::Stack);
    None
}

pub fn set_signal_stack(call: &Call) -> Option<u64> {
    demote_stack(call.args()[0])
}

/// `description` is the address of a `stack_t`.
fn demote_stack(description: u64) -> Option<u64> {
    if access::has_mirrors()
        && let Some([start, flags, len]) = memory::read::<[u64; 3]>(description)
        && flags as c_int != libc::SS_DISABLE
    {
        access::demote_or_warn(start, len, Reason::Stack);
    }
    None
}

pub fn set_thread_stack(call: &Call) -> Option<u64> {
    access::demote_or_warn(call.args()[1], call.args()[2], Reason::Stack);
    None
}

/// stdio reads and writes its buffer by internal calls, which cannot be interposed, and flushes it
/// after the GPU library has shut down.
pub fn set_stream_buffer(call: &Call) -> Option<u64> {
    access::demote_or_warn(call.args()[1], 1, Reason::Io);
    None
}

pub fn demote_if_closed(address: u64, reason: Reason) -> Option<u64> {
    if access::may_be_closed(address) {
        access::demote_or_warn(address, 1, reason);
    }
    None
}
