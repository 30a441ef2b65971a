//! The caller's pointers, as types that make using them safe.
//!
//! Only a C caller can make one of these values, and HSA obliges it to pass a pointer that is valid
//! for the use that the function documents.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::{ptr, slice};

use gpu_sim::{CpuAddress, Twin};

use crate::status::Status;

/// An output pointer.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Succeeds, so that a function can end with this.
    pub fn set(self, value: T) -> Status {
        assert!(!self.0.is_null(), "HIP passed a null output");
        // SAFETY: not null, so valid for writes (see the module's invariant).
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    pub fn is_wanted(&self) -> bool {
        !self.0.is_null()
    }

    /// For an array that the caller said is longer than `index`.
    pub fn element(&self, index: usize) -> Self {
        Self(self.0.wrapping_add(index))
    }

    /// For a field that only some versions of a structure have.
    pub fn cast<U>(self) -> Out<U> {
        Out(self.0.cast())
    }

    /// For an argument that is read as well as written.
    pub fn input(&self) -> In<T> {
        In(self.0)
    }
}

/// An output pointer whose type depends on another argument.
#[repr(transparent)]
pub struct Answer(*mut c_void);

impl Answer {
    pub fn set<T>(self, value: T) -> Status {
        Out(self.0.cast()).set(value)
    }

    pub fn set_bytes(self, bytes: &[u8]) -> Status {
        let out = Out(self.0.cast());
        bytes.iter().enumerate().try_for_each(|(index, byte)| out.element(index).set(*byte))
    }
}

/// A value, or the first of an array, that the caller passes by address.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn get(self) -> T {
        self.elements(1)[0]
    }

    /// For an array that the caller said is this long.
    pub fn elements(self, count: usize) -> Vec<T> {
        if count == 0 {
            return Vec::new();
        }
        // SAFETY: the array has `count` elements (see the module's invariant).
        unsafe { slice::from_raw_parts(self.0, count) }.to_vec()
    }
}

impl In<c_char> {
    pub fn string(self) -> CString {
        // SAFETY: a terminated string (see the module's invariant).
        unsafe { CStr::from_ptr(self.0) }.to_owned()
    }
}

/// The argument that the caller wants passed to its callback.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct UserData(usize);

/// A callback that is called for each item of a list, until it returns anything but success.
pub type Visitor<T> = extern "C" fn(T, UserData) -> Status;

/// An address that may be the CPU's, the GPU's or both.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer(u64);

impl Pointer {
    pub fn get(self) -> u64 {
        self.0
    }

    /// For an address that is the CPU's.
    pub fn on_cpu(self) -> CpuAddress {
        // SAFETY: the caller keeps its memory mapped while the GPU has work to do on it.
        unsafe { CpuAddress::new(self.0) }
    }

    /// For the address of a program's `struct twin_image`.
    pub fn twins(self) -> Vec<Twin> {
        // SAFETY: it is an image, which the program withdraws before its code is unloaded.
        let twins = unsafe { Twin::read_image(ptr::with_exposed_provenance(self.0 as usize)) };
        twins.expect("a twin image starts with its magic number")
    }
}
