//! The allocations in the arena, and the segments that they lie in.
//!
//! An unused guard page follows each allocation, so a pointer just past one belongs to no other.
//! Free space holds zeros on both sides, as fresh managed memory does.

mod address_space;
mod extents;
mod free_list;
mod holes;
mod records;
mod vacancies;

use std::collections::{BTreeMap, BTreeSet};

pub use self::address_space::AddressSpace;
use self::free_list::FreeList;
pub use self::records::{Allocation, Backing, DevicePages, Place, Segment};
pub use self::vacancies::KEPT_BITS;
use crate::addr::{DeviceAddr, GRANULE, HostAddr, PAGE, Span};

/// Allocations below this size share a slab, so that each does not cost a granule on the device.
pub const SLAB_LIMIT: u64 = GRANULE / 2;

/// Bookkeeping only: it changes no mapping and no device memory.
#[derive(Default)]
pub struct Heap {
    allocations: BTreeMap<HostAddr, Allocation>,
    last_id: u64,
    /// The allocations that are `Place::Unexposed`.
    unexposed: BTreeSet<HostAddr>,
    segments: BTreeMap<HostAddr, Segment>,
    /// The start and length of the device pages of each segment that is `Backing::Device`.
    device_ranges: BTreeMap<DeviceAddr, u64>,
    free_in_slabs: FreeList,
}

impl Heap {
    pub fn is_empty(&self) -> bool {
        self.allocations.is_empty()
    }

    pub fn allocations(&self) -> impl Iterator<Item = Allocation> {
        self.allocations.values().copied()
    }

    pub fn allocation_from(&self, start: HostAddr) -> Option<Allocation> {
        self.allocations.get(&start).copied()
    }

    /// The allocation whose pages hold `addr`, or end at it.
    #[inline]
    pub fn allocation_at(&self, addr: HostAddr) -> Option<Allocation> {
        let (_, allocation) = self.allocations.range(..=addr).next_back()?;
        (addr <= allocation.pages().end).then_some(*allocation)
    }

    /// The allocation whose bytes include all of `span`.
    pub fn allocation_around(&self, span: Span) -> Option<Allocation> {
        self.allocation_at(span.start).filter(|allocation| allocation.span.covers(span))
    }

    /// The mirrored allocation whose pages hold all of `span`.
    pub fn mirror_around(&self, span: Span) -> Option<Allocation> {
        self.allocation_at(span.start).filter(|it| it.is_mirrored() && it.pages().covers(span))
    }

    /// The allocations that start in `span`.
    pub fn members(&self, span: Span) -> impl Iterator<Item = Allocation> {
        self.allocations.range(span.start..span.end).map(|(_, member)| *member)
    }

    /// The allocations that have pages in `span`, each with those pages.
    pub fn parts_of(&self, span: Span) -> Vec<(Allocation, Span)> {
        let start = self.allocation_at(span.start).map_or(span.start, |it| it.span.start);
        let parts = self.members(Span { start, ..span }).map(|it| (it, it.pages().clip(span)));
        parts.filter(|(_, part)| !part.is_empty()).collect()
    }

    pub fn has_unexposed(&self) -> bool {
        !self.unexposed.is_empty()
    }

    pub fn unexposed(&self) -> impl Iterator<Item = HostAddr> {
        self.unexposed.iter().copied()
    }

    pub fn segments(&self) -> impl Iterator<Item = Segment> {
        self.segments.values().copied()
    }

    pub fn segment_at(&self, addr: HostAddr) -> Option<Segment> {
        let (_, segment) = self.segments.range(..=addr).next_back()?;
        segment.span.contains(addr).then_some(*segment)
    }

    pub fn segments_in(&self, span: Span) -> Vec<Segment> {
        let first = self.segment_at(span.start).map_or(span.start, |segment| segment.span.start);
        self.segments.range(first..span.end).map(|(_, segment)| *segment).collect()
    }

    pub fn segment_of(&self, allocation: Allocation) -> Segment {
        self.segment_at(allocation.span.start).expect("an allocation lies in a segment")
    }

    /// The bytes that the program has allocated in `segment`.
    pub fn allocated_bytes(&self, segment: Segment) -> u64 {
        self.members(segment.span).map(|member| member.span.len()).sum()
    }

    #[inline]
    pub fn device_address(&self, addr: HostAddr) -> Option<DeviceAddr> {
        let allocation = self.allocation_at(addr)?;
        match allocation.place {
            Place::Mirrored(device) => Some(device + (addr - allocation.span.start)),
            Place::Unexposed | Place::Demoted => None,
        }
    }

    /// The lowest and the highest address for which `is_device_address` holds.
    pub fn device_bounds(&self) -> Option<(DeviceAddr, DeviceAddr)> {
        let (last, len) = self.device_ranges.last_key_value()?;
        Some((*self.device_ranges.keys().next()?, *last + *len))
    }

    /// Whether `addr` points into the device pages of a mirror, or just past them.
    pub fn is_device_address(&self, addr: DeviceAddr) -> bool {
        let range = self.device_ranges.range(..=addr).next_back();
        range.is_some_and(|(start, len)| addr - *start <= *len)
    }

    pub fn insert(&mut self, span: Span) -> Allocation {
        self.last_id += 1;
        let allocation = Allocation { span, id: self.last_id, place: Place::Unexposed };
        self.set_place(allocation, Place::Unexposed);
        allocation
    }

    pub fn remove(&mut self, allocation: Allocation) {
        self.allocations.remove(&allocation.span.start);
        self.unexposed.remove(&allocation.span.start);
    }

    pub fn remove_allocations(&mut self) {
        self.allocations.clear();
        self.unexposed.clear();
    }

    pub fn set_place(&mut self, allocation: Allocation, place: Place) {
        let start = allocation.span.start;
        self.allocations.insert(start, Allocation { place, ..allocation });
        if place == Place::Unexposed {
            self.unexposed.insert(start);
        } else {
            self.unexposed.remove(&start);
        }
    }

    pub fn insert_segment(&mut self, segment: Segment) {
        self.segments.insert(segment.span.start, segment);
    }

    pub fn remove_segment(&mut self, segment: Segment) {
        self.set_backing(segment, Backing::None);
        self.segments.remove(&segment.span.start);
        self.free_in_slabs.withdraw(segment.span);
    }

    /// A demoted slab takes no new allocations.
    pub fn set_backing(&mut self, segment: Segment, backing: Backing) {
        let old = self.segments.insert(segment.span.start, Segment { backing, ..segment });
        if let Some(Segment { backing: Backing::Device(pages), .. }) = old {
            self.device_ranges.remove(&pages.at);
        }
        match backing {
            Backing::Device(pages) => _ = self.device_ranges.insert(pages.at, segment.body.len()),
            Backing::Host => self.free_in_slabs.withdraw(segment.span),
            Backing::None | Backing::Reserved(_) => {}
        }
    }

    pub fn take_from_slabs(&mut self, len: u64) -> Option<HostAddr> {
        self.free_in_slabs.take(len).map(|span| span.start)
    }

    /// Makes a new segment a slab, and takes its first `len` bytes.
    pub fn start_slab(&mut self, slab: Segment, len: u64) -> HostAddr {
        // The last page stays out, so that the free space of two slabs never merges.
        self.free_in_slabs.give(Span::at(slab.span.start + len, GRANULE - len - PAGE));
        slab.span.start
    }

    pub fn return_to_slab(&mut self, span: Span) {
        self.free_in_slabs.give(span);
    }
}
