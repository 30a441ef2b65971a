//! Under `rewrite`: finds pointers that are stored in memory, where they cannot be translated.
//!
//! The program's data is never rewritten. Instead, an allocation whose address a kernel can load is
//! demoted, which makes that address valid on the GPU too. Mirrored pages are scanned as they are
//! uploaded. Memory that stays on the host changes without faults, so it is scanned whenever a
//! launch's arguments lead to it. A pointer that the scan misses is a host address, on which the GPU
//! faults. `ops::search` bounds what that costs.

pub mod arguments;
mod pages;

use std::collections::BTreeSet;

use utpx_common::settings::Addressing;

pub use self::pages::{check_download, holds_device_address};
use self::pages::{has_device_address, managed_addresses, pointers_in};
use crate::addr::{HostAddr, Span, WORD};
use crate::backend::{Backend, Event};
use crate::heap::{Allocation, Heap, Place};

/// A larger allocation on the host is scanned only once, after its demotion, if at all.
pub const MAX_RESCANNED: u64 = 256 << 10;

/// Finding an allocation takes as long as reading this many bytes.
pub const VISIT_BYTES: u64 = 2 << 10;

/// Whether any allocation is mirrored, or may yet be. If none is, every pointer is valid on the GPU.
#[inline]
pub fn has_targets(heap: &Heap) -> bool {
    heap.has_unexposed() || heap.device_bounds().is_some()
}

#[derive(Default)]
pub struct PointerScan {
    /// The demoted allocations that have not been scanned yet.
    unscanned: BTreeSet<HostAddr>,
    /// Addresses found in memory, whose allocations have yet to be demoted. They stay until a whole
    /// traversal has succeeded.
    stored: Vec<HostAddr>,
}

/// A depth-first search for the allocations that a kernel can reach by loading pointers.
#[derive(Clone, Default)]
pub struct Traversal {
    /// Addresses to visit, each with whether it was found in memory rather than in an argument.
    pending: Vec<(HostAddr, bool)>,
    visited: BTreeSet<HostAddr>,
    /// The work so far that another traversal would have to repeat, in bytes read.
    cost: u64,
    has_met_device_address: bool,
}

/// What must change before a traversal can go on.
enum Step {
    Demote(Allocation),
    FirstScan(Allocation),
}

impl Traversal {
    pub fn from_arguments(
        addressing: Addressing,
        heap: &Heap,
        arguments: impl Iterator<Item = HostAddr>,
    ) -> Traversal {
        let on_host =
            |addr: &HostAddr| heap.allocation_at(*addr).is_none_or(|it| it.place == Place::Demoted);
        // What holds pointers is aligned. A `char` with a stale pointer in its padding seldom is.
        let may_hold_pointers =
            |addr: &HostAddr| addressing == Addressing::Rewrite && addr.0.is_multiple_of(WORD);
        let roots = arguments.filter(may_hold_pointers).filter(on_host);
        Traversal { pending: roots.map(|addr| (addr, false)).collect(), ..Traversal::default() }
    }

    /// Adds addresses that were found in memory.
    pub fn with_stored(mut self, stored: &[HostAddr]) -> Traversal {
        self.follow(stored.iter().copied());
        self
    }

    pub fn is_finished(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// Whether a kernel has stored a translated pointer in an unmirrored allocation that it visited.
    pub fn has_met_device_address(&self) -> bool {
        self.has_met_device_address
    }

    fn follow(&mut self, stored: impl IntoIterator<Item = HostAddr>) {
        self.pending.extend(stored.into_iter().map(|addr| (addr, true)));
    }

    /// Returns the pointers in a demoted allocation, unless it has been visited.
    fn visit(
        &mut self,
        backend: Backend<'_>,
        heap: &Heap,
        allocation: Allocation,
    ) -> Vec<HostAddr> {
        if !self.visited.insert(allocation.span.start) {
            return Vec::new();
        }
        if allocation.span.len() <= MAX_RESCANNED {
            self.cost += VISIT_BYTES + allocation.pages().len();
        }
        let found = pointers_in(backend, heap, &[allocation.pages()]);
        self.follow(found.iter().copied());
        found
    }

    fn visit_unmirrored(&mut self, backend: Backend<'_>, heap: &Heap, addr: HostAddr) {
        // Most links point at a block's start, so a block with many is copied only once.
        if self.visited.contains(&addr) {
            return;
        }
        let Some((start, words)) = backend.unmirrored.read(addr) else { return };
        self.cost += VISIT_BYTES + words.len() as u64 * WORD;
        if self.visited.insert(start) {
            let found = managed_addresses(backend).matches(&words);
            self.follow(found.map(|(_, word)| HostAddr(word)));
            if has_device_address(heap, &words) {
                self.has_met_device_address = true;
                backend.report(Event::DeviceAddressStored);
            }
        }
    }
}

impl PointerScan {
    #[inline]
    pub fn has_stored_pointers(&self) -> bool {
        !self.stored.is_empty()
    }

    pub fn stored_pointers(&self) -> &[HostAddr] {
        &self.stored
    }

    pub fn note_stored(&mut self, pointers: Vec<HostAddr>) {
        self.stored.extend(pointers);
    }

    pub fn note_uploaded(&mut self, backend: Backend<'_>, heap: &Heap, spans: &[Span]) {
        self.note_stored(pointers_in(backend, heap, spans));
    }

    pub fn note_demoted(&mut self, allocation: Allocation) {
        self.unscanned.insert(allocation.span.start);
    }

    /// The allocations in `span` are freed.
    pub fn forget(&mut self, span: Span) {
        self.unscanned.extract_if(span.start..span.end, |_| true).for_each(drop);
    }

    /// Whether the traversal would change nothing.
    pub fn finds_nothing(
        &self,
        backend: Backend<'_>,
        heap: &Heap,
        traversal: &mut Traversal,
    ) -> bool {
        self.advance(backend, heap, traversal).is_none()
    }

    /// The next allocation to demote. Once it is, the traversal goes on through it.
    pub fn next_to_demote(
        &mut self,
        backend: Backend<'_>,
        heap: &Heap,
        traversal: &mut Traversal,
    ) -> Option<Allocation> {
        while let Some(step) = self.advance(backend, heap, traversal) {
            match step {
                Step::Demote(allocation) => {
                    traversal.follow([allocation.span.start]);
                    return Some(allocation);
                }
                Step::FirstScan(allocation) => {
                    self.unscanned.remove(&allocation.span.start);
                    // A large one is not scanned again, should the traversal have to start over.
                    self.note_stored(traversal.visit(backend, heap, allocation));
                }
            }
        }
        self.stored.clear();
        None
    }

    fn advance(
        &self,
        backend: Backend<'_>,
        heap: &Heap,
        traversal: &mut Traversal,
    ) -> Option<Step> {
        if !has_targets(heap) {
            // What has not had its first scan gets it when it is next reached.
            traversal.pending.clear();
        }
        while let Some((addr, is_stored)) = traversal.pending.pop() {
            let Some(allocation) = heap.allocation_at(addr) else {
                traversal.visit_unmirrored(backend, heap, addr);
                continue;
            };
            match allocation.place {
                Place::Demoted if self.unscanned.contains(&allocation.span.start) => {
                    return Some(Step::FirstScan(allocation));
                }
                Place::Demoted if allocation.span.len() <= MAX_RESCANNED => {
                    traversal.visit(backend, heap, allocation);
                }
                Place::Unexposed | Place::Mirrored(_) if is_stored => {
                    return Some(Step::Demote(allocation));
                }
                _ => {}
            }
        }
        None
    }
}
