//! Under `rewrite`: finds pointers that are stored in memory, where they cannot be translated.
//!
//! The program's data is never rewritten. Instead, an allocation whose address a kernel can load is
//! demoted, which makes that address valid on the GPU too. Mirrored pages are scanned as they are
//! uploaded. Memory that stays on the host changes without faults, so it is scanned whenever a
//! launch's arguments lead to it. A pointer that the scan misses is a host address, on which the GPU
//! faults.

pub mod arguments;
mod pages;

use std::collections::BTreeSet;

use utpx_common::settings::Addressing;

pub use self::pages::check_download;
use self::pages::{check_words, managed_addresses, pointers_in};
use crate::addr::{HostAddr, Span, WORD};
use crate::backend::Backend;
use crate::heap::{Allocation, Heap, Place};

/// A larger allocation on the host is scanned only once, after its demotion, if at all.
pub const MAX_RESCANNED: u64 = 256 << 10;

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
        let found = pointers_in(backend, heap, &[allocation.pages()]);
        self.follow(found.iter().copied());
        found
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
        mut traversal: Traversal,
    ) -> bool {
        self.advance(backend, heap, &mut traversal).is_none()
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
        while let Some((addr, is_stored)) = traversal.pending.pop() {
            let Some(allocation) = heap.allocation_at(addr) else {
                if let Some((start, words)) = backend.unmirrored.read(addr)
                    && traversal.visited.insert(start)
                {
                    let found = managed_addresses(backend).matches(&words);
                    traversal.follow(found.map(|(_, word)| HostAddr(word)));
                    check_words(backend, heap, &words);
                }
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
