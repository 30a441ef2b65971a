//! The program's memory, as a hooked call names it, and private copies of it.
//!
//! An access here can fault on a closed block, so none is made while the mirror's gate is held.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::{ptr, slice};

use utpx_common::api::Arg;
use utpx_mirror::addr::{HostAddr, PAGE};

use super::call::Words;
use crate::sys;

/// A pointer that the program passed to a hooked function, directly or inside what it passed.
///
/// The function's contract, as the API table records it, makes it valid for the accesses that the
/// function itself would make. Handlers make no others, so a bad pointer crashes the agent only
/// where it would have crashed the driver.
#[derive(Clone, Copy, Debug)]
pub struct Pointer(u64);

/// Integers: any bytes are a value.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u32 {}
impl Plain for u64 {}

impl Pointer {
    pub(super) fn new(address: u64) -> Option<Pointer> {
        (address != 0).then_some(Pointer(address))
    }

    /// An argument that the function's contract makes a pointer to host memory, unless it is null.
    pub fn in_call(words: &Words, arg: Arg) -> Option<Pointer> {
        Pointer::new(words[usize::from(arg)])
    }

    pub fn address(self) -> HostAddr {
        HostAddr(self.0)
    }

    pub fn offset(self, bytes: usize) -> Pointer {
        Pointer(self.0.wrapping_add(bytes as u64))
    }

    /// The element `index` of an array of words.
    pub fn element(self, index: usize) -> Pointer {
        self.offset(index * size_of::<u64>())
    }

    /// The pointer that is stored here, unless it is null.
    pub fn follow(self) -> Option<Pointer> {
        Pointer::new(self.read())
    }

    pub fn read<T: Plain>(self) -> T {
        // SAFETY: see the type.
        unsafe { (self.0 as *const T).read_unaligned() }
    }

    pub fn write<T: Plain>(self, value: T) {
        // SAFETY: see the type.
        unsafe { (self.0 as *mut T).write_unaligned(value) }
    }

    pub fn read_into(self, bytes: &mut [u8]) {
        // SAFETY: see the type; `bytes` is the agent's own memory, so the two do not overlap.
        unsafe { ptr::copy_nonoverlapping(self.0 as *const u8, bytes.as_mut_ptr(), bytes.len()) }
    }

    /// The bytes here, which the program leaves alone during the call.
    pub fn bytes<'call>(self, len: usize) -> &'call [u8] {
        // SAFETY: see the type.
        unsafe { slice::from_raw_parts(self.0 as *const u8, len) }
    }

    /// The same, up to a NUL.
    pub fn string<'call>(self) -> &'call [u8] {
        // SAFETY: see the type.
        unsafe { CStr::from_ptr(self.0 as *const _) }.to_bytes()
    }

    /// Whether every page of `len` bytes from here can be read.
    pub fn is_readable(self, len: usize) -> bool {
        let end = self.0.saturating_add(len as u64);
        (self.0 - self.0 % PAGE..end).step_by(PAGE as usize).all(sys::is_readable)
    }

    /// Reads as many words as lie in ordinary host memory, where the pointer may also be the
    /// device's. Returns how many that was.
    pub fn try_read_into(self, words: &mut [u64]) -> usize {
        let iov_len = size_of_val(words);
        let to = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len };
        let from = libc::iovec { iov_base: self.0 as *mut _, iov_len };
        // The process's id names its first thread, which may have ended.
        let thread = nix::unistd::gettid().as_raw();
        // SAFETY: the kernel checks the source, and writes no more than `words` holds.
        let read = unsafe { libc::process_vm_readv(thread, &to, 1, &from, 1, 0) };
        read.max(0).cast_unsigned() / size_of::<u64>()
    }

    pub fn stage(self, len: usize) -> Staged {
        let mut staged = Staged::zeroed(len);
        self.read_into(staged.bytes_mut());
        staged
    }
}

/// A private, word-aligned buffer to pass in place of the program's. Moving it keeps its address.
pub struct Staged {
    words: Vec<u64>,
    len: usize,
}

impl Staged {
    pub fn zeroed(len: usize) -> Staged {
        Staged { words: vec![0; len.div_ceil(size_of::<u64>())], len }
    }

    pub fn from_words(words: Vec<u64>) -> Staged {
        Staged { len: size_of_val(&words[..]), words }
    }

    /// For the driver, which may also write there.
    pub fn address(&mut self) -> u64 {
        self.words.as_mut_ptr() as u64
    }

    pub fn words(&self) -> &[u64] {
        &self.words
    }

    pub fn words_mut(&mut self) -> &mut [u64] {
        &mut self.words
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the words hold at least `len` bytes, and any bytes are valid words.
        unsafe { slice::from_raw_parts_mut(self.words.as_mut_ptr().cast(), self.len) }
    }
}
