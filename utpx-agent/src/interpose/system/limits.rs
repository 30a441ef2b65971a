//! Adjusts an `RLIMIT_AS` that the program sets after it has a mirror.
//!
//! An arena that was created under no limit reserves terabytes of unused addresses, which would
//! exceed any limit. So they are added to the limit, and subtracted when the program reads it.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

use super::entry::Call;
use super::memory;
use crate::boundary;
use crate::runtime::access;

/// The bytes that were added to the current limit.
static ADDED: AtomicU64 = AtomicU64::new(0);

/// # Safety
/// The call must be `getrlimit`.
pub unsafe fn get(call: &Call) -> Option<u64> {
    change(call, 0, None, Some(1))
}

/// # Safety
/// The call must be `setrlimit`.
pub unsafe fn set(call: &Call) -> Option<u64> {
    change(call, 0, Some(1), None)
}

/// # Safety
/// The call must be `prlimit`.
pub unsafe fn exchange(call: &Call) -> Option<u64> {
    let is_own = call.int(0) == 0 || call.int(0).cast_unsigned() == std::process::id();
    is_own.then(|| change(call, 1, Some(2), Some(3))).flatten()
}

/// The arguments are positions: of the resource, and of the pointers to the new and the old limits.
fn change(call: &Call, resource: usize, new: Option<usize>, old: Option<usize>) -> Option<u64> {
    let surplus = access::unused_addresses();
    if call.args()[resource] as u32 != libc::RLIMIT_AS || surplus == 0 || !boundary::is_program() {
        return None;
    }
    let wanted = new.and_then(|arg| memory::read::<[u64; 2]>(call.args()[arg]));
    let raised = wanted.map(|limits| limits.map(|limit| limit.saturating_add(surplus)));
    let result = match new.zip(raised.as_ref()) {
        // SAFETY: it is a `struct rlimit` that outlasts the call.
        Some((arg, raised)) => unsafe { call.with(arg, raised.as_ptr() as u64) }.forward(),
        None => call.forward(),
    };
    if result as i32 != 0 {
        return Some(result);
    }
    let added = ADDED.load(Ordering::Relaxed);
    if let Some(old) = old.map(|arg| call.args()[arg] as *mut [u64; 2]).filter(|old| !old.is_null())
    {
        let own = |limit: u64| {
            if limit == libc::RLIM_INFINITY { limit } else { limit.saturating_sub(added) }
        };
        // SAFETY: the call has just stored the old limits there.
        unsafe { old.write_unaligned(old.read_unaligned().map(own)) };
    }
    ADDED.store(if raised.is_some() { surplus } else { added }, Ordering::Relaxed);
    Some(result)
}
