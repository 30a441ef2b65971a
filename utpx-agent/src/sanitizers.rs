//! Support for programs that are built with a sanitizer.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr};

use crate::arch::{ifunc_constructor, weak};

/// Leaks a value that only machine code or a library refers to, and keeps it reachable for a leak
/// checker. A statically linked checker may export nothing for `ignore` to call.
pub fn leak<T: ?Sized>(value: Box<T>) -> &'static mut T {
    static KEPT: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let value = Box::leak(value);
    KEPT.lock().expect("a panic ends the process").push(ptr::from_mut(value).addr());
    value
}

/// Makes sanitizers start or stop ignoring this thread. They see the agent's calls to libc, but
/// neither its locks nor the pointers on its stack.
#[inline]
pub fn ignore(begin: bool) {
    if weak!("__lsan_disable") | weak!("AnnotateIgnoreWritesBegin") != 0 {
        annotate(begin);
    }
}

#[cold]
fn annotate(begin: bool) {
    // LeakSanitizer's take no arguments.
    type Annotation = unsafe extern "C" fn(file: *const c_char, line: c_int);
    let functions = if begin {
        [weak!("__lsan_disable"), weak!("AnnotateIgnoreWritesBegin")]
    } else {
        [weak!("__lsan_enable"), weak!("AnnotateIgnoreWritesEnd")]
    };
    for function in functions.into_iter().filter(|function| *function != 0) {
        // SAFETY: each can be called as that type.
        unsafe { mem::transmute::<usize, Annotation>(function)(c"".as_ptr(), 0) };
    }
}

// AddressSanitizer's shared runtime exits unless the first library in the loader's list has its
// name, since another library's `malloc` could override its own. The agent defines no `malloc`, so
// it takes such a name until its constructors run. Setting the option that skips the check would
// override the program's own options.
//
// The check precedes every constructor, and only ifunc resolvers run earlier.
ifunc_constructor!("utpx_restore_name" => borrow_name);

const BORROWED_NAME: &CStr = c"libutpx.so, ahead of libasan.so";

static OWN_NAME: AtomicPtr<c_char> = AtomicPtr::new(ptr::null_mut());

/// The public part of `struct link_map`.
#[repr(C)]
struct LinkMap {
    base: usize,
    name: *mut c_char,
    dynamic: *const u8,
    next: *mut LinkMap,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct Loader {
    version: c_int,
    first: *mut LinkMap,
}

/// libc has not started yet, so this calls nothing.
extern "C" fn borrow_name() -> extern "C" fn() {
    if weak!("__asan_init") != 0 {
        OWN_NAME.store(rename(BORROWED_NAME.as_ptr().cast_mut()), Ordering::Relaxed);
    }
    restore_name
}

extern "C" fn restore_name() {
    let name = OWN_NAME.load(Ordering::Relaxed);
    if !name.is_null() {
        rename(name);
    }
}

/// Returns the agent's old name in the loader's list, or null if it is not there.
fn rename(name: *mut c_char) -> *mut c_char {
    unsafe extern "C" {
        static _r_debug: Loader;
        static _DYNAMIC: u8;
    }
    // SAFETY: the loader is running this, so its list is whole and stays as it is.
    unsafe {
        let mut object = _r_debug.first;
        while !object.is_null() && (*object).dynamic != &raw const _DYNAMIC {
            object = (*object).next;
        }
        object.as_mut().map_or(ptr::null_mut(), |own| mem::replace(&mut own.name, name))
    }
}
