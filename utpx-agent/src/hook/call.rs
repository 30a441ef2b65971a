//! One hooked call: its arguments, the memory that they point to, and forwarding it.
//!
//! Every function in the API table takes only integers and pointers, so a call is its argument
//! words. Pointers come only from the words that the program passed, and only as the table declares
//! them. Replacing an argument changes what the library gets, and nothing that the agent reads or
//! writes. What the library and the GPU then do with an address is beyond what Rust can check.

#![allow(unsafe_code)]

use std::ffi::CStr;

use utpx_common::api::{Arg, Len, MAX_ARGS, Op, Place, Pointee, Symbol};
use utpx_mirror::addr::HostAddr;

use super::memory::{self, BounceBuffer, Image, Input, Output};
use super::route::{Route, Row};
use crate::boundary::Thread;

/// A call's arguments. Those past the function's last are garbage, and are passed on unused.
pub type Words = [u64; MAX_ARGS];

/// To replace arguments, change a clone. It borrows the buffers that it is given, so they outlive
/// the forwarded call.
///
/// The methods panic if the table does not declare an argument as what it is used for.
#[derive(Clone)]
pub struct Call<'call> {
    thread: &'static Thread,
    route: &'static Route,
    row: &'static Row,
    passed: &'call Words,
    /// What the library gets, if that differs.
    replaced: Option<Words>,
}

impl<'call> Call<'call> {
    /// # Safety
    ///
    /// `row` must be the route's, and `passed` must be valid arguments of its function throughout
    /// `'call`.
    pub(super) unsafe fn new(
        thread: &'static Thread,
        route: &'static Route,
        row: &'static Row,
        passed: &'call Words,
    ) -> Call<'call> {
        Call { thread, route, row, passed, replaced: None }
    }

    pub fn symbol(&self) -> &'static Symbol {
        &self.row.symbol
    }

    pub fn op(&self) -> &'static Op {
        &self.row.op
    }

    /// An address in the stack on which the program made the call.
    pub fn caller_stack(&self) -> HostAddr {
        self.thread.caller_stack()
    }

    /// The argument as the program passed it.
    pub fn word(&self, arg: Arg) -> u64 {
        self.passed[usize::from(arg)]
    }

    /// `None` if the word is a field of a structure whose pointer is null.
    #[inline]
    pub fn word_at(&self, place: Place) -> Option<u64> {
        match place {
            Place::Arg(arg) => Some(self.word(arg)),
            Place::Field { arg, offset } => Some(self.input(arg)?.read(offset.into())),
        }
    }

    /// `None` if the pointer is null, as for the methods below.
    pub fn input(&self, arg: Arg) -> Option<Input<'call>> {
        let Some(Pointee::In(len)) = self.symbol().pointee(arg) else { self.undeclared(arg) };
        // SAFETY: the table says that the function reads this many bytes through this argument.
        unsafe { Input::new(self.word(arg), self.len(len)) }
    }

    pub fn output(&self, arg: Arg) -> Option<Output<'call>> {
        let Some(Pointee::Out(len)) = self.symbol().pointee(arg) else { self.undeclared(arg) };
        // SAFETY: the table says that the function writes this many bytes through this argument.
        unsafe { Output::new(self.word(arg), self.len(len)) }
    }

    /// The word that a successful call has stored through `arg`.
    pub fn stored(&self, arg: Arg) -> Option<u64> {
        Some(self.output(arg)?.as_input().read(0))
    }

    /// A copy of an array of words. Also `None` if it is so long that the library will refuse it.
    pub fn word_array(&self, arg: Arg) -> Option<BounceBuffer> {
        const MAX_LEN: usize = size_of::<u64>() << 24;
        self.input(arg).filter(|array| array.len() <= MAX_LEN).map(Input::to_buffer)
    }

    /// A structure that has grown between versions, at its largest size if that much is mapped.
    /// The kernel cannot tell that for a mirror's protected pages, so `is_mirrored` skips the test.
    pub fn grown_input(&self, arg: Arg, is_mirrored: bool) -> Option<Input<'call>> {
        let Some(Pointee::Grown { size, max }) = self.symbol().pointee(arg) else {
            self.undeclared(arg)
        };
        let address = self.word(arg);
        let is_whole = is_mirrored || memory::is_readable(address, max.into());
        // SAFETY: the function reads `size` bytes, and the few after those are mapped if claimed.
        unsafe { Input::new(address, if is_whole { max } else { size }.into()) }
    }

    /// The string, without its NUL.
    pub fn string(&self, arg: Arg) -> Option<&'call [u8]> {
        let Some(Pointee::String) = self.symbol().pointee(arg) else { self.undeclared(arg) };
        let address = self.word(arg);
        // SAFETY: the table says that it is a C string, which the program keeps for the call.
        (address != 0).then(|| unsafe { CStr::from_ptr(address as *const _) }.to_bytes())
    }

    pub fn image(&self, arg: Arg) -> Option<Image<'call>> {
        let Some(Pointee::Image) = self.symbol().pointee(arg) else { self.undeclared(arg) };
        // SAFETY: the table says that it is a code object, which the program keeps for the call.
        unsafe { Image::new(self.word(arg)) }
    }

    /// Replaces a number, or an address for the GPU.
    pub fn set_word(&mut self, arg: Arg, word: u64) {
        if self.symbol().pointee(arg).is_some() {
            self.undeclared(arg);
        }
        self.replace(arg, word);
    }

    /// Replaces a pointer to host memory. The buffer is padded to the size that the table declares.
    pub fn substitute(&mut self, arg: Arg, buffer: &'call mut BounceBuffer) {
        match self.symbol().pointee(arg) {
            None | Some(Pointee::Callback) => self.undeclared(arg),
            Some(Pointee::Out(len) | Pointee::In(len @ Len::Bytes(_))) => {
                buffer.grow(self.len(len))
            }
            Some(_) => {}
        }
        self.replace(arg, buffer.address());
    }

    /// Replaces the callback of an [`Op::HostFunction`].
    ///
    /// # Safety
    ///
    /// `callback` must be a function of the type that the row says, which the library may call with
    /// `argument`.
    pub unsafe fn set_callback(&mut self, callback: u64, argument: u64) {
        let Op::HostFunction { function, data, .. } = *self.op() else { self.undeclared(0) };
        self.replace(function, callback);
        self.replace(data, argument);
    }

    /// Calls the original function. See also [`ABANDONED`](crate::boundary::ABANDONED).
    #[inline]
    pub fn forward(&self) -> u32 {
        let forwarded = self.replaced.as_ref().unwrap_or(self.passed);
        // SAFETY: the program's words are valid, each substituted buffer is live, and the other
        // replaced words are numbers or addresses for the GPU.
        unsafe { self.route.forward(self.thread, self.passed, forwarded) }
    }

    fn replace(&mut self, arg: Arg, word: u64) {
        self.replaced.get_or_insert(*self.passed)[usize::from(arg)] = word;
    }

    fn len(&self, len: Len) -> usize {
        let (count, stride) = match len {
            Len::Bytes(bytes) => (1, bytes),
            Len::Array { count, stride } => (self.word(count) as usize, stride),
            Len::Array32 { count, stride } => (self.word(count) as u32 as usize, stride),
        };
        count.saturating_mul(stride.into())
    }

    #[cold]
    fn undeclared(&self, arg: Arg) -> ! {
        panic!("the API table does not allow this use of word {arg} of {}", self.symbol().name)
    }
}
