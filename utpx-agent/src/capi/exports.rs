//! The functions of `include/utpx.h`, which documents them.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use utpx_mirror::addr::HostAddr;

use super::allocation::Description;
use crate::runtime::access::{self, Access, Hold};
use crate::runtime::allocations::{Allocation, Event, REGISTRY};
use crate::status::STATUS;
use crate::{boundary, pages, state};

const API_VERSION: u32 = 1;

const OK: c_int = 0;

#[derive(Clone, Copy)]
enum Error {
    Invalid = 1,
    NotFound = 2,
    Gpu = 3,
    Forked = 4,
}

const EVENT_ALLOCATED: u32 = 1;
const EVENT_FREEING: u32 = 2;

const ACCESS_READ: u32 = 1;
const ACCESS_READ_WRITE: u32 = 3;

type Callback =
    unsafe extern "C-unwind" fn(event: u32, allocation: &Description, context: *mut c_void);

/// A forked child must not take the locks that it inherited.
fn status(body: impl FnOnce() -> Result<(), Error>) -> c_int {
    let result = if state::is_disabled() { Err(Error::Forked) } else { boundary::enter(body) };
    result.map_or_else(|error| error as c_int, |()| OK)
}

/// # Safety
///
/// `out` must be null or writable.
unsafe fn store<T>(out: *mut T, value: T) -> Result<(), Error> {
    // SAFETY: the caller's promise.
    (!out.is_null()).then(|| unsafe { out.write(value) }).ok_or(Error::Invalid)
}

#[unsafe(no_mangle)]
pub extern "C" fn utpx_api_version() -> u32 {
    API_VERSION
}

/// # Safety
///
/// `out` must be null, or writable for `out_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn utpx_query(pointer: u64, out: *mut u8, out_size: usize) -> c_int {
    status(|| {
        if out.is_null() || out_size < Description::FIRST_SIZE {
            return Err(Error::Invalid);
        }
        let found = Description::of(&REGISTRY.find(HostAddr(pointer)).ok_or(Error::NotFound)?);
        // SAFETY: the caller's promise.
        unsafe {
            out.write_bytes(0, out_size);
            out.copy_from(bytemuck::bytes_of(&found).as_ptr(), out_size.min(size_of_val(&found)));
        }
        Ok(())
    })
}

/// # Safety
///
/// `out` must be null or writable, and any thread may call `callback` until the subscription ends.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn utpx_subscribe(
    callback: Option<Callback>,
    context: *mut c_void,
    out: *mut u64,
) -> c_int {
    status(|| {
        let callback = callback.filter(|_| !out.is_null()).ok_or(Error::Invalid)?;
        let context = context as usize;
        let notify = move |event, allocation: &Allocation| {
            let event = match event {
                Event::Allocated => EVENT_ALLOCATED,
                Event::Freeing => EVENT_FREEING,
            };
            let described = Description::of(allocation);
            // SAFETY: the caller's promise.
            boundary::call_program(|| unsafe {
                callback(event, &described, context as *mut c_void)
            });
        };
        // SAFETY: the caller's promise; it is not null.
        REGISTRY.subscribe(notify, |subscription| unsafe { out.write(subscription) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn utpx_unsubscribe(subscription: u64) -> c_int {
    status(|| REGISTRY.unsubscribe(subscription).then_some(()).ok_or(Error::NotFound))
}

/// # Safety
///
/// `out` must be null or writable.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn utpx_hold(
    start: u64,
    size: u64,
    access: u32,
    out: *mut Option<Box<Hold>>,
) -> c_int {
    // SAFETY: the caller's promise.
    let cleared = unsafe { store(out, None) };
    status(|| {
        cleared?;
        let access = match access {
            ACCESS_READ => Access::Read,
            ACCESS_READ_WRITE => Access::Write,
            _ => return Err(Error::Invalid),
        };
        pages::io_queues::trust_program();
        if size == 0 || !access::is_mirrored(start) {
            return Ok(());
        }
        let allocation = access::find(start).ok_or(Error::NotFound)?;
        if size > allocation.span.end - HostAddr(start) || access::in_host_function() {
            return Err(Error::Invalid);
        }
        let hold = access::hold(start, Some(size), access).map_err(|_| Error::Gpu)?;
        hold.make_explicit();
        // SAFETY: as above.
        unsafe { store(out, Some(Box::new(hold))) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn utpx_release(held: Option<Box<Hold>>) {
    boundary::enter(|| drop(held));
}

/// # Safety
///
/// `name` must be null or a C string, and `out` null or writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn utpx_counter(name: *const c_char, out: *mut u64) -> c_int {
    status(|| {
        // SAFETY: the caller's promise.
        let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
        let name = name.ok_or(Error::Invalid)?.to_bytes();
        let found = STATUS.iter().find(|(known, _)| known.as_bytes() == name);
        // SAFETY: the caller's promise.
        unsafe { store(out, found.ok_or(Error::NotFound)?.1) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn utpx_counter_name(index: usize) -> *const c_char {
    static NAMES: LazyLock<Vec<CString>> = LazyLock::new(|| {
        STATUS.iter().map(|(name, _)| CString::new(name).expect("it is an identifier")).collect()
    });
    boundary::enter(|| NAMES.get(index).map_or(ptr::null(), |name| name.as_ptr()))
}
