//! Managed memory that the program allocated before the agent was injected.
//!
//! It stays native. The agent learns of it by asking the library about the addresses in kernels'
//! arguments. From then on it is advised and prefetched, and searched for pointers to mirrors.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard};

use utpx_mirror::addr::{HostAddr, PAGE, Span};
use utpx_mirror::{AddressFilter, UnmirroredMemory};

use super::driver::Stream;
use super::kernel::{Invocation, Needs};
use super::unmirrored::Home;
use super::{Runtime, advise, query};

/// Where Linux places mappings. A pair of small integers lies below.
const ADDRESSES: AddressFilter =
    AddressFilter(Span { start: HostAddr(1 << 44), end: HostAddr(1 << 47) }, Span::EMPTY);
const MAX_REMEMBERED: usize = 1 << 16;

#[derive(Default)]
pub struct Earlier(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// Pages of other memory. No earlier allocation can come to lie there.
    foreign: HashSet<HostAddr>,
    /// What is being freed must not be recorded once the free has looked for its record.
    freeing: Vec<HostAddr>,
}

impl Earlier {
    /// Learns of the allocations that a launch leads to, and prefetches those that it is given.
    pub fn before_launch(&self, runtime: &Runtime, invocation: Invocation, stream: Stream) {
        let needs = Needs { closing: Span::EMPTY, pointers: Some(ADDRESSES) };
        let Ok(Some(arguments)) = invocation.stage(runtime, needs) else { return };
        let mut given = arguments.addresses();
        let known = self.lock();
        given.retain(|addr| !known.foreign.contains(&addr.page().start));
        drop(known);
        let mut left = given.clone();
        while let Some(addr) = left.pop() {
            if let Some((_, words)) =
                self.adopt(runtime, addr).and_then(|found| runtime.unmirrored.read(found))
            {
                left.extend(ADDRESSES.matches(&words).map(|(_, word)| HostAddr(word)));
            }
        }
        advise::prefetch(runtime, &given, stream);
    }

    pub fn while_freeing<T>(&self, pointer: HostAddr, free: impl FnOnce() -> T) -> T {
        self.lock().freeing.push(pointer);
        let result = free();
        let mut known = self.lock();
        let index = known.freeing.iter().position(|other| *other == pointer);
        known.freeing.swap_remove(index.expect("it was pushed above"));
        result
    }

    /// The start of the allocation at `addr`, if it is an earlier one that was not known yet.
    fn adopt(&self, runtime: &Runtime, addr: HostAddr) -> Option<HostAddr> {
        let (driver, page) = (&runtime.driver, addr.page().start);
        if query::locate(runtime, addr.0).is_some() {
            return None;
        }
        let mut known = self.lock();
        if known.foreign.contains(&page) || runtime.unmirrored.find(addr).is_some() {
            return None;
        }
        let context = driver.current_context();
        let ask = || Ok((driver.managed_span(addr)?, driver.current_device()?));
        let Ok((Some(span), device)) = driver.within(context, ask) else {
            if known.foreign.len() == MAX_REMEMBERED {
                known.foreign.clear();
            }
            known.foreign.insert(page);
            return None;
        };
        if known.freeing.iter().any(|pointer| span.contains(*pointer)) {
            return None;
        }
        runtime.unmirrored.insert(span, context, device, Home::Native);
        if span.len() >= PAGE {
            advise::allocation(driver, span, context, device);
        }
        Some(span.start)
    }

    fn lock(&self) -> MutexGuard<'_, Known> {
        self.0.lock().expect("a panic ends the process")
    }
}
