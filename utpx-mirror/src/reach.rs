//! Under `rewrite`: pointers that lie in memory, where they cannot be translated.
//!
//! The program's data is never rewritten. Instead, an allocation whose address a kernel can load is
//! demoted, which makes that address good on the GPU too. Mirrored pages are searched as they go up.
//! Memory that stays on the host changes unseen, so it is searched whenever a launch's arguments
//! lead to it. A pointer that slips past is a host address, on which the GPU faults.

use std::collections::BTreeSet;

use utpx_common::settings::Addressing;

use super::demote::Reason;
use super::filter::AddressFilter;
use super::state::{Allocation, BLOCK, Place, State};
use super::{Device, Error, HostPages};
use crate::Event;
use crate::addr::{DeviceAddr, HostAddr, PAGE, Span};

const WORD: u64 = size_of::<u64>() as u64;

/// A larger allocation on the host is searched only as it is demoted, if at all.
pub const MAX_RESCANNED: u64 = 256 << 10;

/// A search for the allocations that a kernel can reach by loading pointers.
#[derive(Default)]
pub struct Walk {
    /// Addresses to visit, each with whether it was found in memory rather than in an argument.
    pending: Vec<(HostAddr, bool)>,
    visited: BTreeSet<HostAddr>,
}

impl Walk {
    pub fn from_memory(found: Vec<HostAddr>) -> Walk {
        Walk { pending: found.into_iter().map(|addr| (addr, true)).collect(), ..Walk::default() }
    }
}

/// What must change before a walk can go on.
enum Step {
    Demote(Allocation),
    FirstSearch(Allocation),
}

impl<D: Device, P: HostPages> State<D, P> {
    pub fn filter(&self) -> AddressFilter {
        AddressFilter(self.pages.arena(), self.small.bounds())
    }

    pub fn walk_from_arguments(&self, arguments: impl Iterator<Item = HostAddr>) -> Walk {
        let on_host =
            |addr: &HostAddr| self.allocation_at(*addr).is_none_or(|it| it.place == Place::Demoted);
        // What holds pointers is aligned. A `char` with a stale pointer in its padding seldom is.
        let may_lead_on =
            |addr: &HostAddr| self.addressing == Addressing::Rewrite && addr.0.is_multiple_of(WORD);
        let roots = arguments.filter(may_lead_on).filter(on_host);
        Walk { pending: roots.map(|addr| (addr, false)).collect(), ..Walk::default() }
    }

    /// Whether the walk would change nothing.
    pub fn finds_nothing(&self, mut walk: Walk) -> bool {
        self.advance(&mut walk).is_none()
    }

    /// Walks on from `revealed` too, which stays as it is until all has gone well.
    pub fn demote_reached(&mut self, mut walk: Walk) -> Result<(), Error> {
        walk.pending.extend(self.revealed.iter().map(|addr| (*addr, true)));
        while let Some(step) = self.advance(&mut walk) {
            match step {
                Step::Demote(allocation) => {
                    self.demote(self.segment_of(&allocation), Reason::AddressInMemory)?;
                    walk.pending.push((allocation.span.start, true));
                }
                Step::FirstSearch(allocation) => {
                    self.unsearched.remove(&allocation.span.start);
                    // A large one is not searched again, should the walk have to start over.
                    let known = walk.pending.len();
                    self.search(allocation, &mut walk);
                    self.revealed.extend(walk.pending[known..].iter().map(|(addr, _)| *addr));
                }
            }
        }
        self.revealed.clear();
        Ok(())
    }

    fn advance(&self, walk: &mut Walk) -> Option<Step> {
        while let Some((addr, in_memory)) = walk.pending.pop() {
            let Some(allocation) = self.allocation_at(addr) else {
                if let Some((start, words)) = self.small.read(addr)
                    && walk.visited.insert(start)
                {
                    let found = self.filter().matches(&words);
                    walk.pending.extend(found.map(|(_, word)| (HostAddr(word), true)));
                    self.warn_of_device_addresses(&words);
                }
                continue;
            };
            match allocation.place {
                Place::Demoted if self.unsearched.contains(&allocation.span.start) => {
                    return Some(Step::FirstSearch(allocation));
                }
                Place::Demoted if allocation.span.len() <= MAX_RESCANNED => {
                    self.search(allocation, walk)
                }
                Place::Unexposed | Place::Mirrored(_) if in_memory => {
                    return Some(Step::Demote(allocation));
                }
                _ => {}
            }
        }
        None
    }

    fn search(&self, allocation: Allocation, walk: &mut Walk) {
        if walk.visited.insert(allocation.span.start) {
            let found = self.pointers_in(&[allocation.pages()]);
            walk.pending.extend(found.into_iter().map(|addr| (addr, true)));
        }
    }

    /// The addresses in these pages that may be of managed memory. Each span is a part of one
    /// allocation, and the host has its newest copy.
    pub fn pointers_in(&self, spans: &[Span]) -> Vec<HostAddr> {
        let filter = self.filter();
        let mut found = Vec::new();
        // A linked structure holds millions of pointers into one allocation, and one is enough.
        let mut last = Span::EMPTY;
        self.for_each_block(spans, filter, |start, words| {
            for (index, word) in filter.matches(words) {
                let addr = HostAddr(word);
                if !last.contains(addr) && !self.is_header(start + index as u64 * WORD, addr) {
                    last = self.allocation_at(addr).map_or(last, |target| target.span);
                    found.push(addr);
                }
            }
        });
        found
    }

    /// Whether the pointer stored `at` is an allocator's record of where its own block starts, which
    /// no kernel follows. C++ stdpar keeps one, with the block's size after it, before every array.
    fn is_header(&self, at: HostAddr, pointer: HostAddr) -> bool {
        let Some(Allocation { span, .. }) = self.allocation_at(at) else { return false };
        if !(span.start..=at).contains(&pointer) {
            return false;
        }
        let mut size = [0];
        if (pointer == span.start || at - pointer < PAGE) && span.covers(Span::at(at, 2 * WORD)) {
            self.pages.read(at + WORD, &mut size);
        }
        let block = Span::at(pointer, size[0]);
        block.contains(at + WORD) && span.covers(block)
    }

    /// Looks through what was just downloaded.
    pub fn check_download(&self, spans: &[Span]) {
        let filter = self.device_addresses();
        self.for_each_block(spans, filter, |_, words| self.warn_of_device_addresses(words));
    }

    /// They are only compared, so it does no harm that these are not host addresses.
    fn device_addresses(&self) -> AddressFilter {
        let ends = self.device_ranges.first_key_value().zip(self.device_ranges.last_key_value());
        let bounds = ends.map_or(Span::EMPTY, |((first, _), (last, len))| Span {
            start: HostAddr(first.0),
            end: HostAddr(last.0 + len + 1),
        });
        AddressFilter(bounds, Span::EMPTY)
    }

    fn warn_of_device_addresses(&self, words: &[u64]) {
        let in_a_mirror = |(_, word): (usize, u64)| {
            let range = self.device_ranges.range(..=DeviceAddr(word)).next_back();
            range.is_some_and(|(start, len)| word - start.0 <= *len)
        };
        if self.device_addresses().matches(words).any(in_a_mirror) {
            self.environment.report(Event::DeviceAddressStored);
        }
    }

    /// Visits at least the blocks that hold a word that passes `filter`. Does nothing under `same`, where
    /// pointers in memory need no care.
    fn for_each_block(
        &self,
        spans: &[Span],
        filter: AddressFilter,
        mut visit: impl FnMut(HostAddr, &[u64]),
    ) {
        if self.addressing == Addressing::Rewrite {
            let mut words = Vec::new();
            for block in spans.iter().flat_map(|span| self.pages.scan(*span, BLOCK, filter)) {
                words.resize((block.len() / WORD) as usize, 0);
                self.pages.read(block.start, &mut words);
                visit(block.start, &words);
            }
        }
    }
}
