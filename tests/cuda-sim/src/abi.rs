//! The caller's pointers, as types that make using them safe.
//!
//! Only a C caller can make one of these values, and the driver API obliges it to pass either null
//! or a pointer that is valid for the use that the function documents.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};

use gpu_sim::{CpuAddress, Twin};

use crate::error::{Error, Result, Status, require};

/// An output pointer.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn unwanted() -> Self {
        Self(std::ptr::null_mut())
    }

    pub fn check(&self) -> Status {
        require(!self.0.is_null())
    }

    pub fn set(&self, value: T) -> Status {
        self.check().map(|()| self.set_if_wanted(value))
    }

    pub fn set_if_wanted(&self, value: T) {
        self.set_element(0, value);
    }

    /// For an array that the caller said is longer than `index`.
    pub fn set_element(&self, index: usize, value: T) {
        if !self.0.is_null() {
            // SAFETY: not null, so valid for writes (see the module's invariant).
            unsafe { self.0.add(index).write_unaligned(value) }
        }
    }

    /// For a result whose type depends on another argument.
    pub fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }

    /// For an argument that is read as well as written.
    pub fn input(&self) -> In<T> {
        In(self.0)
    }
}

/// A value, or the first of an array, that the caller passes by address.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn addr(self) -> usize {
        self.0.addr()
    }

    pub fn get(self) -> Result<T> {
        self.element(0)
    }

    /// For an array that the caller said is longer than `index`.
    pub fn element(self, index: usize) -> Result<T> {
        require(!self.is_null())?;
        // SAFETY: not null, so valid for reads (see the module's invariant).
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    pub fn elements(self, count: usize) -> Result<Vec<T>> {
        (0..count).map(|index| self.element(index)).collect()
    }

    /// For a value whose type depends on another argument.
    pub fn cast<U>(self) -> In<U> {
        In(self.0.cast())
    }
}

impl In<c_char> {
    pub fn string(self) -> Result<CString> {
        require(!self.is_null())?;
        // SAFETY: not null, so a terminated string (see the module's invariant).
        Ok(unsafe { CStr::from_ptr(self.0) }.to_owned())
    }
}

/// The code of a module or a library.
#[repr(transparent)]
pub struct Image(*const c_void);

impl Image {
    pub fn twins(self) -> Result<Vec<Twin>> {
        require(!self.0.is_null())?;
        // SAFETY: not null, so an image, and no format of those is shorter than 8 bytes.
        unsafe { Twin::read_image(self.0) }.or_else(|| self.ptx()).ok_or(Error::INVALID_IMAGE)
    }

    fn ptx(&self) -> Option<Vec<Twin>> {
        // SAFETY: an image has 8 bytes at least, and one that starts like PTX is a terminated string.
        let text = unsafe {
            let start = self.0.cast::<[u8; 8]>().read();
            (start.starts_with(b"//") || start == *b".version")
                .then(|| CStr::from_ptr(self.0.cast()))
        };
        Twin::of_ptx(text?.to_str().ok()?)
    }
}

/// An address that may be the CPU's, the GPU's or both.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer(u64);

impl Pointer {
    pub fn get(self) -> u64 {
        self.0
    }

    pub fn offset(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// For an address that the GPU has no mapping for.
    pub fn on_cpu(self) -> Result<CpuAddress> {
        require(self.0 != 0)?;
        // SAFETY: the caller keeps its memory mapped until the driver has finished with it.
        Ok(unsafe { CpuAddress::new(self.0) })
    }
}
