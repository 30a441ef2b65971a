//! The program's memory, as a hooked call's arguments name it, and bounce buffers for it.
//!
//! An [`Input`] or an [`Output`] is bounded by the length that the API table gives, and cannot
//! outlive its call. The function's contract makes that memory valid, so a bad pointer crashes the
//! agent only where it would have crashed the library.
//!
//! An access can fault on a protected page of a mirror, so none may be made under the submission
//! lock.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::{ptr, slice};

use bytemuck::Pod;
use utpx_mirror::addr::{HostAddr, PAGE};

use crate::sys;

const WORD: usize = size_of::<u64>();

/// Memory that the hooked function reads.
#[derive(Clone, Copy)]
pub struct Input<'call> {
    start: *const u8,
    len: usize,
    call: PhantomData<&'call ()>,
}

impl<'call> Input<'call> {
    /// `None` for a null pointer.
    ///
    /// # Safety
    ///
    /// Unless `address` is 0, `len` bytes there must be readable throughout `'call`.
    pub unsafe fn new(address: u64, len: usize) -> Option<Input<'call>> {
        (address != 0).then_some(Input { start: address as *const u8, len, call: PhantomData })
    }

    pub fn address(self) -> HostAddr {
        HostAddr(self.start as u64)
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn read<T: Pod>(self, offset: usize) -> T {
        // SAFETY: the range is readable, by the constructor's contract, and any bytes are a `T`.
        unsafe { self.locate(offset, size_of::<T>()).cast::<T>().read_unaligned() }
    }

    /// Fills `bytes` from the start.
    pub fn read_into(self, bytes: &mut [u8]) {
        let from = self.locate(0, bytes.len());
        // SAFETY: the source is readable, and `bytes` is borrowed exclusively.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), bytes.len()) }
    }

    /// At most the first `len` bytes.
    pub fn truncate(self, len: usize) -> Input<'call> {
        Input { len: self.len.min(len), ..self }
    }

    pub fn to_buffer(self) -> BounceBuffer {
        let mut buffer = BounceBuffer::zeroed(self.len);
        self.read_into(&mut buffer.bytes_mut()[..self.len]);
        buffer
    }

    fn locate(self, offset: usize, len: usize) -> *const u8 {
        assert!(len <= self.len && offset <= self.len - len, "access beyond a call's argument");
        self.start.wrapping_add(offset)
    }
}

/// Memory that the hooked function writes.
#[derive(Clone, Copy)]
pub struct Output<'call>(Input<'call>);

impl<'call> Output<'call> {
    /// `None` for a null pointer.
    ///
    /// # Safety
    ///
    /// Unless `address` is 0, `len` bytes there must be readable and writable throughout `'call`.
    pub unsafe fn new(address: u64, len: usize) -> Option<Output<'call>> {
        // SAFETY: the caller's promise.
        unsafe { Input::new(address, len) }.map(Output)
    }

    pub fn len(self) -> usize {
        self.0.len
    }

    /// For reading what has been stored.
    pub fn as_input(self) -> Input<'call> {
        self.0
    }

    pub fn write<T: Pod>(self, value: T) {
        self.write_at(0, value);
    }

    pub fn write_at<T: Pod>(self, offset: usize, value: T) {
        let to = self.0.locate(offset, size_of::<T>()).cast_mut();
        // SAFETY: the range is writable, by the constructor's contract.
        unsafe { to.cast::<T>().write_unaligned(value) }
    }
}

/// A code object, whose length only its own headers give.
#[derive(Clone, Copy)]
pub struct Image<'call>(Input<'call>);

impl<'call> Image<'call> {
    /// `None` for a null pointer.
    ///
    /// # Safety
    ///
    /// Unless it is 0, `address` must be that of a code object which stays mapped and unchanged
    /// throughout `'call`.
    pub(super) unsafe fn new(address: u64) -> Option<Image<'call>> {
        // SAFETY: no bytes are claimed yet.
        unsafe { Input::new(address, 0) }.map(Image)
    }

    /// `None` if the range is not all mapped, as when a header overstates the length.
    pub fn get(self, offset: usize, len: usize) -> Option<&'call [u8]> {
        let start = self.0.address().0.checked_add(offset as u64)?;
        // SAFETY: the range is mapped, and the constructor's contract keeps the image unchanged.
        is_readable(start, len).then(|| unsafe { slice::from_raw_parts(start as *const u8, len) })
    }
}

/// Whether the kernel can read every page of the range.
pub fn is_readable(address: u64, len: usize) -> bool {
    let end = address.saturating_add(len as u64);
    (address - address % PAGE..end).step_by(PAGE as usize).all(sys::is_readable)
}

/// Reads from an address that may be unmapped, or may be the device's. Returns how many words were
/// in ordinary host memory.
pub fn read_if_mapped(address: u64, words: &mut [u64]) -> usize {
    let iov_len = size_of_val(words);
    let to = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len };
    let from = libc::iovec { iov_base: address as *mut _, iov_len };
    // The process id names the first thread, which may have exited.
    let thread = nix::unistd::gettid().as_raw();
    // SAFETY: the kernel checks the source, and writes no more than `words` holds.
    let read = unsafe { libc::process_vm_readv(thread, &to, 1, &from, 1, 0) };
    read.max(0).cast_unsigned() / WORD
}

/// A word-aligned buffer that the library gets in place of the program's. Its address is stable.
pub struct BounceBuffer(Vec<u64>);

impl BounceBuffer {
    /// `len` bytes, rounded up to whole words.
    pub fn zeroed(len: usize) -> BounceBuffer {
        BounceBuffer(vec![0; len.div_ceil(WORD)])
    }

    pub fn from_words(words: Vec<u64>) -> BounceBuffer {
        BounceBuffer(words)
    }

    /// Appends zeros, up to at least `len` bytes.
    pub(super) fn grow(&mut self, len: usize) {
        self.0.resize(self.0.len().max(len.div_ceil(WORD)), 0);
    }

    /// For the library, which may also write there.
    pub fn address(&mut self) -> u64 {
        self.0.as_mut_ptr() as u64
    }

    pub fn words(&self) -> &[u64] {
        &self.0
    }

    pub fn words_mut(&mut self) -> &mut [u64] {
        &mut self.0
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
