//! Removes the injector's two variables from the environment, in place.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use utpx_common::injection::MARKER;

/// Runs before the program's own code, so no other thread uses the environment.
pub fn remove_additions() {
    unsafe extern "C" {
        static environ: *mut *const c_char;
    }
    // SAFETY: the environment is an array of C strings that ends with a null pointer.
    let (entries, marker) = unsafe {
        let len = (0..).take_while(|index| !environ.add(*index).read().is_null()).count();
        let entries = slice::from_raw_parts_mut(environ, len + 1);
        let is_marker = |it: &*const c_char| CStr::from_ptr(*it).to_bytes() == MARKER.as_bytes();
        let marker = entries[..len].iter().rposition(is_marker);
        (entries, marker)
    };
    let Some(preload) = marker.and_then(|marker| marker.checked_sub(1)) else { return };
    entries[preload..].rotate_left(2);
    // Some runtimes look for the auxiliary vector directly after the environment. The two spare
    // words become an `AT_IGNORE` entry.
    if let [.., kind, value] = entries {
        (*kind, *value) = (ptr::without_provenance(libc::AT_IGNORE as usize), ptr::null());
    }
}
