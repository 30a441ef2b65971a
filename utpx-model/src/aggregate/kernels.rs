//! Launches by kernel name.
//!
//! The probes count launches by handle, and a handle may name several kernels in turn. Each
//! sighting says at which count a name takes over.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use serde::Serialize;

use crate::demangle;
use crate::text::Raw as Symbol;

/// What one process's lookups may take of the tracer's memory. Later ones are not kept.
const MAX_LOOKUP_BYTES: usize = 256 << 20;
/// About what a lookup takes besides its name.
const LOOKUP_OVERHEAD: usize = 64;

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Kernel {
    /// Demangled. `None`, like `symbol`, for the launches whose kernel could not be named.
    pub name: Option<Rc<str>>,
    pub symbol: Option<Symbol>,
    pub launches: u64,
}

#[derive(Default)]
pub struct Kernels {
    /// For each handle, the name that it was last looked up by, and in which generation.
    lookups: HashMap<u64, (Symbol, u64)>,
    lookup_bytes: usize,
    /// For each handle, its names, each with the count of launches at which it took over.
    reigns: HashMap<u64, Vec<(u64, Option<Symbol>)>>,
    demangled: RefCell<HashMap<Symbol, Rc<str>>>,
}

impl Kernels {
    pub fn look_up(&mut self, handle: u64, generation: u64, name: Symbol) {
        self.bind(handle, (!name.is_empty()).then_some((name, generation)));
    }

    pub fn alias(&mut self, handle: u64, of: u64) {
        self.bind(handle, self.lookups.get(&of).cloned());
    }

    pub fn knows(&self, handle: u64) -> bool {
        self.lookups.contains_key(&handle)
    }

    /// What the handle names now.
    pub fn name(&self, handle: u64) -> Option<Rc<str>> {
        let (_, symbol) = self.reigns.get(&handle)?.last()?;
        symbol.as_ref().map(|symbol| self.readable(symbol))
    }

    /// What the handle was last looked up as.
    pub fn looked_up(&self, handle: u64) -> Option<String> {
        self.lookups.get(&handle).map(|(symbol, _)| demangle::readable(symbol))
    }

    pub fn forget_lookups(&mut self) {
        self.lookups.clear();
        self.lookup_bytes = 0;
    }

    /// A lookup is the documented source of a name, and is trusted within its generation. After
    /// an unload its module may be gone, so a plausible guess then comes first.
    pub fn sight(&mut self, handle: u64, generation: u64, earlier_launches: u64, guess: Symbol) {
        let name = match self.lookups.get(&handle) {
            Some((name, since)) if *since == generation || !is_identifier(&guess) => {
                Some(name.clone())
            }
            _ => is_identifier(&guess).then_some(guess),
        };
        let reigns = self.reigns.entry(handle).or_default();
        match reigns.last_mut() {
            // Racing threads each report the same name, in any order.
            Some((start, last)) if *last == name => *start = earlier_launches.min(*start),
            Some(_) => reigns.push((earlier_launches, name)),
            None => reigns.push((0, name)),
        }
    }

    /// Shares out `launches`, of which `handles` accounts for some or all. The busiest is first.
    pub fn totals(&self, handles: &[(u64, u64)], launches: u64) -> Vec<Kernel> {
        let mut named = BTreeMap::<&Symbol, u64>::new();
        for (handle, total) in handles {
            let mut end = *total;
            for (start, name) in self.reigns.get(handle).into_iter().flatten().rev() {
                if let Some(name) = name.as_ref().filter(|_| *start < end) {
                    *named.entry(name).or_default() += end - start;
                }
                end = end.min(*start);
            }
        }
        let unnamed = launches.saturating_sub(named.values().sum());
        let kernel = |(symbol, launches): (&Symbol, u64)| Kernel {
            name: Some(self.readable(symbol)),
            symbol: Some(symbol.clone()),
            launches,
        };
        let mut kernels: Vec<_> = named.into_iter().map(kernel).collect();
        kernels.extend((unnamed != 0).then_some(Kernel {
            name: None,
            symbol: None,
            launches: unnamed,
        }));
        kernels.sort_by_key(|kernel| Reverse(kernel.launches));
        kernels
    }

    fn readable(&self, symbol: &Symbol) -> Rc<str> {
        let mut known = self.demangled.borrow_mut();
        known.entry(symbol.clone()).or_insert_with(|| demangle::readable(symbol).into()).clone()
    }

    fn bind(&mut self, handle: u64, lookup: Option<(Symbol, u64)>) {
        let cost = |(name, _): &(Symbol, u64)| name.len() + LOOKUP_OVERHEAD;
        self.lookup_bytes -= self.lookups.remove(&handle).as_ref().map_or(0, cost);
        if let Some(lookup) = lookup.filter(|it| self.lookup_bytes + cost(it) <= MAX_LOOKUP_BYTES) {
            self.lookup_bytes += cost(&lookup);
            self.lookups.insert(handle, lookup);
        }
    }
}

/// Whether the bytes could be a kernel's name. A single letter is as likely to be chance.
fn is_identifier(name: &[u8]) -> bool {
    name.len() > 1
        && !name[0].is_ascii_digit()
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_$".contains(byte))
}
