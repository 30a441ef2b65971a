//! The heap of a program that is built with ROCm 7's `--hipstdpar-interpose-alloc`.
//!
//! Its compiler turns every allocation into `__libc_memalign`, which other programs do not call, and
//! then advice that makes the block accessible to the GPU. The large blocks come from the mirror
//! instead. Code that was built without that option may free or resize them too.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use utpx_common::event::MIN_GRANTED_BYTES;
use utpx_mirror::addr::{HostAddr, Span};

use super::entry::Call;
use crate::loader::{self, Object};
use crate::runtime::heap;
use crate::{boundary, injected};

pub fn allocate(call: &Call) -> Option<u64> {
    let [alignment, len, ..] = call.args();
    // After an injection, the program has addresses of `free` that do not lead to the agent.
    if len < MIN_GRANTED_BYTES || injected::is_late() || !boundary::is_program() {
        return None;
    }
    let mirror = || is_stdpar_on_glibc(call).then(|| heap::allocate(alignment, len))?;
    boundary::enter(mirror).map(|start| start.0)
}

/// Another allocator's `operator delete` does not call `free`, so the agent would not see it.
fn is_stdpar_on_glibc(call: &Call) -> bool {
    static LOADS: AtomicU64 = AtomicU64::new(0);
    static ANSWER: AtomicBool = AtomicBool::new(false);
    let is_stdpar = |object: &Object<'_>| {
        let imports = |name| object.got_entries().any(|it| it.name == name && !it.is_defined);
        imports(c"__libc_memalign") && imports(c"hipMemAdvise")
    };
    let is_glibc = |object: &Object<'_>| {
        let version = object.symbols().and_then(|it| it.function(b"gnu_get_libc_version", None));
        object.contains(call.function()) && version.is_some()
    };
    let loads = loader::counts().loads;
    if LOADS.load(Ordering::Acquire) != loads {
        let both = |all: &[Object<'_>]| all.iter().any(is_glibc) && all.iter().any(is_stdpar);
        ANSWER.store(loader::with_objects(both), Ordering::Relaxed);
        LOADS.store(loads, Ordering::Release);
    }
    ANSWER.load(Ordering::Relaxed)
}

pub fn free(call: &Call) -> Option<u64> {
    heap::free(HostAddr(call.args()[0])).then_some(0)
}

pub fn usable_size(call: &Call) -> Option<u64> {
    block_of(call).map(Span::len)
}

/// A block that grows moves to the C library's heap, where no advice covers it, as without the agent.
///
/// # Safety
/// The call must be `realloc`.
pub unsafe fn resize(call: &Call) -> Option<u64> {
    let (old, len) = (block_of(call)?, call.args()[1]);
    let mut new = 0;
    if len > old.len() {
        // SAFETY: with a null pointer, `realloc` allocates.
        new = unsafe { call.with(0, 0) }.forward();
        if new == 0 {
            return Some(0);
        }
        // SAFETY: both blocks are live and distinct, and the new one is the longer.
        unsafe {
            ptr::copy_nonoverlapping(old.start.0 as *const u8, new as *mut u8, old.len() as usize);
        }
    } else if len > 0 {
        return Some(old.start.0);
    }
    heap::free(old.start);
    Some(new)
}

fn block_of(call: &Call) -> Option<Span> {
    heap::find(call.args()[0]).filter(|block| block.start.0 == call.args()[0])
}
