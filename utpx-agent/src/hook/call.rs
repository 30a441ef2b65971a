//! The way from a patched function into Rust, and back out to the original.
//!
//! Every function in the API table takes only integers and pointers, so one shim serves them all:
//! a call is its argument words.

#![allow(unsafe_code)]

use std::mem;

use utpx_common::api::{Arg, Guard, MAX_ARGS, Op, Place, Symbol};
use utpx_mirror::ReadbackId;

use super::route::Route;
use super::user::{Pointer, Staged};
use crate::arch::{REGISTER_ARGS, word_shim};
use crate::boundary::{self, Thread};
use crate::log::log;
use crate::state;

/// A call's arguments. Those past the function's last are garbage, and are passed on unused.
pub type Words = [u64; MAX_ARGS];

pub trait Handler: Sync {
    /// Returns the call's status code.
    fn handle(&'static self, call: &mut Call) -> u32;
    /// A wait comes to these two instead. The second may run on another thread, or never.
    fn before_wait(&'static self, call: &Call) -> Option<ReadbackId>;
    /// Only after a wait that has succeeded.
    fn after_wait(&'static self, readback: Option<ReadbackId>);
    /// Whether the guard has anything to do for this call. This runs unshielded, and takes no lock.
    fn applies(&self, guard: &Guard, words: &Words) -> bool;
    /// Makes the guard's checks, and then the call, unless they fail it.
    fn guard(&'static self, guard: &Guard, words: &Words, proceed: &dyn Fn() -> u32) -> u32;
}

pub struct Call {
    thread: &'static Thread,
    route: &'static Route,
    symbol: &'static Symbol,
    words: Words,
}

impl Call {
    pub(super) fn handle(
        thread: &'static Thread,
        route: &'static Route,
        symbol: &'static Symbol,
        words: &Words,
    ) -> u32 {
        boundary::enter_cancellable(thread, move || {
            if !matches!(symbol.op, Op::Launch { .. }) {
                boundary::defer_cancellation();
            }
            let code = route.handler.handle(&mut Call { thread, route, symbol, words: *words });
            trace(symbol, words, code);
            code
        })
    }

    /// The thread is outside the agent meanwhile. A wait is where a signal's handler exits and
    /// where a fiber yields, and the calls that follow are the program's.
    pub(super) fn wait(
        thread: &'static Thread,
        route: &'static Route,
        symbol: &'static Symbol,
        words: &Words,
    ) -> u32 {
        /// Apart, so that the thread is looked up again.
        #[inline(never)]
        fn on_current_thread(body: impl FnOnce()) {
            boundary::enter(body);
        }
        let readback = boundary::enter(|| {
            route.handler.before_wait(&Call { thread, route, symbol, words: *words })
        });
        let code = invoke(route.original, words);
        on_current_thread(|| {
            if code == 0 && !state::is_disabled() {
                route.handler.after_wait(readback);
            }
            trace(symbol, words, code);
        });
        code
    }

    pub fn symbol(&self) -> &'static Symbol {
        self.symbol
    }

    pub fn word(&self, arg: Arg) -> u64 {
        self.words[usize::from(arg)]
    }

    pub fn set_word(&mut self, arg: Arg, word: u64) {
        self.words[usize::from(arg)] = word;
    }

    pub fn pointer(&self, arg: Arg) -> Option<Pointer> {
        Pointer::in_call(&self.words, arg)
    }

    /// A copy of the `count` words that an argument points to. `None` if they are the library's to
    /// refuse: the pointer is null, or they are too many.
    pub fn array(&self, arg: Arg, count: u64) -> Option<Staged> {
        const MAX_COUNT: u64 = 1 << 24;
        let pointer = self.pointer(arg).filter(|_| count <= MAX_COUNT)?;
        Some(pointer.stage(count as usize * size_of::<u64>()))
    }

    /// `None` if the word would be in a structure whose pointer is null.
    pub fn word_at(&self, place: Place) -> Option<u64> {
        match place {
            Place::Arg(arg) => Some(self.word(arg)),
            Place::Field { arg, offset } => Some(self.pointer(arg)?.offset(offset.into()).read()),
        }
    }

    pub fn pointer_at(&self, place: Place) -> Option<Pointer> {
        Pointer::new(self.word_at(place)?)
    }

    /// Calls the original function with the words as they are now. See also [`boundary::ABANDONED`].
    pub fn forward(&self) -> u32 {
        self.route.forward(self.thread, &self.words)
    }
}

fn trace(symbol: &Symbol, words: &Words, code: u32) {
    log!(Trace, "{}{:x?} = {code}", symbol.name, &words[..REGISTER_ARGS]);
}

/// `original` is one of those that `prepare` made.
pub(super) fn invoke(original: u64, words: &Words) -> u32 {
    type W = u64;
    type Original =
        unsafe extern "C-unwind" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> u32;
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p] = *words;
    // SAFETY: the address is a function's, and under the System V ABI a function ignores words
    // beyond its own. Its arguments are the program's, or a handler's stand-ins.
    unsafe {
        let original = mem::transmute::<u64, Original>(original);
        original(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
    }
}

pub fn entry_address() -> u64 {
    entry as *const () as u64
}

word_shim!(fn entry: MAX_ARGS => dispatch);

extern "C-unwind" fn dispatch(route: &'static Route, words: &Words, _caller: u64) -> u32 {
    route.enter(words)
}
