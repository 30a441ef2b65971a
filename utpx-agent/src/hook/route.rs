//! Where a patched function's calls go: to its row's handler, past its guard, to the original.
//!
//! The guard comes last so that it sees the words as the library will: what the handler has copied
//! to private memory needs no hold.

use utpx_common::api::{Guard, Symbol};

use super::call::{self, Call, Handler, Words};

pub struct Route {
    pub symbol: Option<&'static Symbol>,
    pub guard: Option<Guard>,
    pub original: u64,
    pub handler: &'static dyn Handler,
}

impl Route {
    /// The word that a stub must pass to `call::entry`.
    pub fn leak(self) -> u64 {
        Box::into_raw(Box::new(self)) as u64
    }

    pub fn enter(&'static self, words: &Words) -> u32 {
        match self.symbol {
            _ if call::passes_through() => call::invoke(self.original, words),
            Some(symbol) => Call::handle(self, symbol, words),
            None => self.forward(words),
        }
    }

    pub fn forward(&self, words: &Words) -> u32 {
        let proceed = || call::invoke(self.original, words);
        match &self.guard {
            Some(guard) => self.handler.guard(guard, words, &proceed),
            None => proceed(),
        }
    }
}
