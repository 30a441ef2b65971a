//! Managed memory that the program allocated before the agent was injected.
//!
//! It stays native. The agent discovers it by querying the library about the addresses in kernels'
//! arguments, and adds it to the registry. From then on it is advised and prefetched, and scanned for
//! pointers to mirrors.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard};

use utpx_mirror::addr::{HostAddr, PAGE, Span};
use utpx_mirror::{AddressFilter, UnmirroredMemory};

use super::allocations::Placement;
use super::driver::Stream;
use super::kernel::{Invocation, Needs};
use super::{Runtime, advise};

/// Where Linux places mappings. A pair of small integers, read as one word, is below.
const ADDRESSES: AddressFilter =
    AddressFilter(Span { start: HostAddr(1 << 44), end: HostAddr(1 << 47) }, Span::EMPTY);
const MAX_FOREIGN_PAGES: usize = 1 << 16;

#[derive(Default)]
pub struct PreexistingMemory(Mutex<Exclusions>);

/// The addresses that must not be adopted.
#[derive(Default)]
struct Exclusions {
    /// Pages of other memory. No preexisting allocation can appear there.
    foreign: HashSet<HostAddr>,
    /// What is being freed must not be recorded once the free has looked for its record.
    freeing: Vec<HostAddr>,
}

impl PreexistingMemory {
    /// Adopts the allocations that a launch can reach, and prefetches those that it is given.
    #[inline(never)]
    pub fn before_launch(&self, runtime: &Runtime, invocation: Invocation, stream: Stream) {
        let Ok(Some(arguments)) = invocation.copy(Needs::pointers(ADDRESSES)) else { return };
        let mut given = arguments.addresses().to_vec();
        let excluded = self.lock();
        given.retain(|addr| !excluded.foreign.contains(&addr.page().start));
        drop(excluded);
        let mut left = given.clone();
        while let Some(addr) = left.pop() {
            if let Some((_, words)) =
                self.adopt(runtime, addr).and_then(|found| runtime.allocations.read(found))
            {
                left.extend(ADDRESSES.matches(&words).map(|(_, word)| HostAddr(word)));
            }
        }
        advise::prefetch(runtime, &given, stream);
    }

    pub fn while_freeing<T>(&self, pointer: HostAddr, free: impl FnOnce() -> T) -> T {
        self.lock().freeing.push(pointer);
        let result = free();
        let mut excluded = self.lock();
        let index = excluded.freeing.iter().position(|other| *other == pointer);
        excluded.freeing.swap_remove(index.expect("it was pushed above"));
        result
    }

    /// The start of the allocation at `addr`, if it is a preexisting one that had no record.
    #[allow(unsafe_code)]
    fn adopt(&self, runtime: &Runtime, addr: HostAddr) -> Option<HostAddr> {
        let (driver, page) = (&runtime.driver, addr.page().start);
        if runtime.find_managed(addr.0).is_some() {
            return None;
        }
        let mut excluded = self.lock();
        if excluded.foreign.contains(&page) || runtime.allocations.find_unmirrored(addr).is_some() {
            return None;
        }
        let context = driver.current_context();
        let ask = || Ok((driver.managed_span(addr)?, driver.current_device()?));
        let Ok((Some(span), device)) = driver.within(context, ask) else {
            if excluded.foreign.len() == MAX_FOREIGN_PAGES {
                excluded.foreign.clear();
            }
            excluded.foreign.insert(page);
            return None;
        };
        if excluded.freeing.iter().any(|pointer| span.contains(*pointer)) {
            return None;
        }
        // SAFETY: the library has just reported it as managed memory, which the host can read. No free
        // of it is under way, and a later one finds its record.
        if !unsafe { runtime.allocations.adopt(span, context, device, Placement::Native) } {
            return None;
        }
        if span.len() >= PAGE {
            advise::allocation(driver, span, context, device);
        }
        Some(span.start)
    }

    fn lock(&self) -> MutexGuard<'_, Exclusions> {
        self.0.lock().expect("a panic ends the process")
    }
}
