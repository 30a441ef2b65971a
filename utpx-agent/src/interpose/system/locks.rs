//! pthread locks that lie in mirrored memory.

#![allow(unsafe_code)]

use std::ffi::c_int;

use super::buffers::{Buffer, demote_if_closed, with_holds};
use super::entry::Call;
use super::memory;
use crate::runtime::access::{self, Reason};

/// # Safety
/// The call must be `pthread_mutex_lock`.
pub unsafe fn lock_mutex(call: &Call) -> Option<u64> {
    lock(call, libc::pthread_mutex_trylock)
}

/// # Safety
/// The call must be `pthread_rwlock_rdlock`.
pub unsafe fn lock_for_reading(call: &Call) -> Option<u64> {
    lock(call, libc::pthread_rwlock_tryrdlock)
}

/// # Safety
/// The call must be `pthread_rwlock_wrlock`.
pub unsafe fn lock_for_writing(call: &Call) -> Option<u64> {
    lock(call, libc::pthread_rwlock_trywrlock)
}

/// An uncontended lock makes no system call, and so needs no hold.
fn lock<T>(call: &Call, attempt: unsafe extern "C" fn(*mut T) -> c_int) -> Option<u64> {
    // SAFETY: the program is locking this lock.
    match unsafe { attempt(call.args()[0] as *mut T) } {
        taken @ (0 | libc::EOWNERDEAD) => Some(taken as u64),
        _ => with_holds(call, &[Buffer::Value(0)]),
    }
}

/// A thread that finds the routine running will sleep on a futex. A hold will not do, since the
/// thread may yet run the routine itself, and that may throw.
pub fn run_once(call: &Call) -> Option<u64> {
    const UNDER_WAY: u32 = 1;
    memory::read::<u32>(call.args()[0]).filter(|state| state & UNDER_WAY != 0)?;
    demote_if_closed(call.args()[0], Reason::Lock)
}

/// The kernel releases a robust mutex as its owner exits, when no fault is served any more.
///
/// # Safety
/// The call must be `pthread_mutex_init`.
pub unsafe fn make_mutex(call: &Call) -> Option<u64> {
    let [mutex, attributes, ..] = call.args();
    let mut robustness = libc::PTHREAD_MUTEX_STALLED;
    if attributes != 0 && access::is_mirrored(mutex) {
        // SAFETY: the program is making a mutex with these attributes.
        unsafe { libc::pthread_mutexattr_getrobust(attributes as _, &mut robustness) };
    }
    if robustness == libc::PTHREAD_MUTEX_ROBUST {
        access::demote_or_warn(mutex, 1, Reason::Lock);
    }
    None
}
