//! Where a patched function's calls go: to its row's handler, past its guard, to the original.
//!
//! The guard comes last so that it sees the words as the library will: what the handler has copied
//! to private memory needs no hold.

use std::ptr;

use utpx_common::api::{Guard, Op, Symbol};

use super::call::{self, Call, Handler, Words};
use crate::boundary::{self, ABANDONED, Thread};
use crate::sanitizers;

pub struct Route {
    pub symbol: Option<&'static Symbol>,
    pub guard: Option<Guard>,
    pub original: u64,
    pub handler: &'static dyn Handler,
}

impl Route {
    /// The word that a stub must pass to `call::entry`.
    pub fn leak(self) -> u64 {
        ptr::from_mut(sanitizers::leak(Box::new(self))) as u64
    }

    pub fn enter(&'static self, words: &Words) -> u32 {
        let thread = boundary::thread();
        match self.symbol {
            _ if thread.passes_through() => call::invoke(self.original, words),
            Some(symbol @ Symbol { op: Op::Wait, .. }) => Call::wait(thread, self, symbol, words),
            Some(symbol) => Call::handle(thread, self, symbol, words),
            None => self.guard_only(words),
        }
    }

    pub(super) fn forward(&self, thread: &Thread, words: &Words) -> u32 {
        let proceed = || boundary::forward(thread, || call::invoke(self.original, words));
        match &self.guard {
            Some(guard) => self.handler.guard(guard, words, &proceed),
            None => proceed(),
        }
    }

    /// Calls that the library or a callback makes meanwhile stay hooked.
    fn guard_only(&self, words: &Words) -> u32 {
        let invoke = || call::invoke(self.original, words);
        match self.guard.as_ref().filter(|guard| self.handler.applies(guard, words)) {
            Some(guard) => boundary::enter(|| {
                self.handler
                    .guard(guard, words, &|| boundary::call_program(invoke).unwrap_or(ABANDONED))
            }),
            None => invoke(),
        }
    }
}
