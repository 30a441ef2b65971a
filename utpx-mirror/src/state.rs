//! What the state lock guards. Each part owns its fields; `ops` makes them work together.

use crate::backend::{Device, HostPages};
use crate::coherence::Coherence;
use crate::grace::Grace;
use crate::heap::{AddressSpace, Heap};
use crate::holds::Holds;
use crate::overrides::Overrides;
use crate::placement::Policy;
use crate::prefetch::{ReadAhead, Readback};
use crate::scan::PointerScan;

#[derive(Default)]
pub struct State {
    pub heap: Heap,
    pub address_space: AddressSpace,
    pub coherence: Coherence,
    pub holds: Holds,
    pub overrides: Overrides,
    pub placement: Policy,
    pub grace: Grace,
    pub read_ahead: ReadAhead,
    pub readback: Readback,
    pub scan: PointerScan,
}

impl State {
    pub fn new(device: &dyn Device, pages: &dyn HostPages) -> State {
        State { address_space: AddressSpace::new(device, pages), ..State::default() }
    }

    /// Whether nothing is in progress that new GPU work would have to finish or cancel.
    #[inline]
    pub fn is_settled(&self) -> bool {
        !self.coherence.has_shadow_copies()
            && !self.scan.has_stored_pointers()
            && !self.readback.is_in_flight()
    }

    /// Whether the device has every page of every allocation, so that any kernel may run.
    pub fn is_all_on_device(&self) -> bool {
        !self.coherence.has_open_pages() && !self.heap.has_unexposed() && self.is_settled()
    }
}
