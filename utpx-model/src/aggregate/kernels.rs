//! Launches by kernel name.
//!
//! The probes count launches by handle, and a handle may be reused for several kernels in turn.
//! Each first-launch event says from which launch count a name applies.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use crate::demangle;
use crate::recorded::Raw as Symbol;
use crate::report::KernelLaunches;

/// The limit on the tracer's memory for one process's lookups. Later ones are dropped.
const MAX_LOOKUP_BYTES: usize = 256 << 20;
/// The approximate size of a lookup, besides its name.
const LOOKUP_OVERHEAD: usize = 64;

#[derive(Default)]
pub struct Kernels {
    /// For each handle, the name that it was last looked up by, and in which generation.
    lookups: HashMap<u64, (Symbol, u64)>,
    lookup_bytes: usize,
    /// For each handle, its names, each with the launch count from which it applies.
    names: HashMap<u64, Vec<(u64, Option<Symbol>)>>,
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

    /// The handle's current name.
    pub fn name(&self, handle: u64) -> Option<Rc<str>> {
        let (_, symbol) = self.names.get(&handle)?.last()?;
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
    pub fn first_launch(
        &mut self,
        handle: u64,
        generation: u64,
        earlier_launches: u64,
        guess: Symbol,
    ) {
        let name = match self.lookups.get(&handle) {
            Some((name, since)) if *since == generation || !is_identifier(&guess) => {
                Some(name.clone())
            }
            _ => is_identifier(&guess).then_some(guess),
        };
        let names = self.names.entry(handle).or_default();
        match names.last_mut() {
            // Racing threads each report the same name, in any order.
            Some((start, last)) if *last == name => *start = earlier_launches.min(*start),
            Some(_) => names.push((earlier_launches, name)),
            None => names.push((0, name)),
        }
    }

    /// Divides `launches` among the kernels; `handles` accounts for some or all of them. The kernel
    /// with the most comes first.
    pub fn totals(&self, handles: &[(u64, u64)], launches: u64) -> Vec<KernelLaunches> {
        let mut named = BTreeMap::<&Symbol, u64>::new();
        for (handle, total) in handles {
            let mut end = *total;
            for (start, name) in self.names.get(handle).into_iter().flatten().rev() {
                if let Some(name) = name.as_ref().filter(|_| *start < end) {
                    *named.entry(name).or_default() += end - start;
                }
                end = end.min(*start);
            }
        }
        let unnamed = launches.saturating_sub(named.values().sum());
        let kernel = |(symbol, launches): (&Symbol, u64)| KernelLaunches {
            name: Some(self.readable(symbol)),
            symbol: Some(symbol.clone()),
            launches,
        };
        let mut kernels: Vec<_> = named.into_iter().map(kernel).collect();
        kernels.extend((unnamed != 0).then_some(KernelLaunches {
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
