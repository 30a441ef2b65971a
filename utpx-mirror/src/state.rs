//! The mirror's records. The sibling modules each add one job's methods.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use utpx_common::settings::Addressing;
use utpx_common::status::Status;

use super::atomics::Writers;
use super::churn::Churn;
use super::demote::Reason;
use super::free_list::FreeList;
use super::habit::{Habit, Peek};
use super::hold::{Held, HoldId};
use super::holes::Holes;
use super::loan::Loan;
use super::placement::Vacancies;
use super::spans::SpanSet;
use super::thrash::Stalls;
use super::{Access, Device, HostPages, UnmirroredMemory};
use crate::addr::{DeviceAddr, HostAddr, PAGE, Span};

/// The unit of a fault and of a partial copy, counted from an allocation's start.
pub const BLOCK: u64 = 64 << 10;

pub struct State<D, P> {
    pub device: D,
    pub pages: P,
    pub small: &'static dyn UnmirroredMemory,
    pub addressing: Addressing,
    pub status: &'static Status,
    pub environment: &'static dyn crate::Environment,

    pub allocations: BTreeMap<HostAddr, Allocation>,
    pub next_id: u64,
    /// The allocations that are `Place::Unexposed`.
    pub unexposed: BTreeSet<HostAddr>,
    /// The demoted allocations that have not been searched for pointers yet.
    pub unsearched: BTreeSet<HostAddr>,
    pub segments: BTreeMap<HostAddr, Segment>,
    /// The start and length of the device pages of each segment that is `Backing::Device`.
    pub device_ranges: BTreeMap<DeviceAddr, u64>,
    pub vacancies: Vacancies,
    pub holes: Holes,
    /// The parts of the arena that are mapped.
    pub extents: SpanSet,
    pub free_in_slabs: FreeList,
    /// Where the program has put mappings of its own, in demoted segments.
    pub remapped: SpanSet,
    /// What a forked child is to find zeroed.
    pub wiped_on_fork: SpanSet,

    /// The Host and Shared pages of mirrored allocations. An unused page lies between any two
    /// allocations, so a run never spans two.
    pub open: SpanSet,
    /// The Host pages among them.
    pub dirty: SpanSet,
    /// The granules among those that may be mapped in one piece.
    pub whole: SpanSet,
    /// The unexposed allocations in watched segments, each with the page after it.
    pub kept_open: SpanSet,
    pub holds: BTreeMap<HoldId, Held>,
    pub loans: Vec<Loan>,
    /// The pages of `loans`.
    pub lent: SpanSet,
    /// Addresses found in memory, whose allocations have yet to be demoted.
    pub revealed: Vec<HostAddr>,
    /// The ranges whose alias is pinned: each one's start and end.
    pub pins: BTreeMap<HostAddr, HostAddr>,

    /// What scans are expected to need next.
    pub ahead: VecDeque<(Span, Access)>,
    pub habits: Vec<Habit>,
    /// The waits in a row that could serve no habit.
    pub missed_waits: u32,
    pub peek: Option<Peek>,
    /// Counts the changes to these records.
    pub changes: u64,

    /// The thread that was last let go, and when.
    pub last_fault: Option<(u32, Instant)>,
    /// The thread whose work last had to be prepared for.
    pub last_closer: u32,
    /// By segment.
    pub stalls: BTreeMap<HostAddr, Stalls>,
    pub churn: BTreeMap<HostAddr, Churn>,
    pub writers: BTreeMap<HostAddr, Writers>,
    /// Whether all admitted work is known to be over.
    pub drained: bool,
    pub reasons_given: BTreeSet<Reason>,
}

#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    /// The bytes that the program asked for.
    pub span: Span,
    pub id: u64,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The GPU has not been given its address. It is plain host memory, and never closes.
    Unexposed,
    /// It has device pages, from this address.
    Mirrored(DeviceAddr),
    /// The GPU uses its host pages.
    Demoted,
}

/// Whole granules that get device pages, or are demoted, together: one large allocation, or a
/// slab of small ones.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub span: Span,
    /// The part that allocations can occupy, and that the GPU must therefore reach.
    pub body: Span,
    pub backing: Backing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    None,
    /// Device pages that nothing uses yet.
    Reserved(DevicePages),
    /// The segment is watched exactly while it has these.
    Device(DevicePages),
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DevicePages {
    /// What the device allocated.
    pub base: DeviceAddr,
    pub len: u64,
    /// Where the segment's body starts within that.
    pub at: DeviceAddr,
}

impl Segment {
    pub fn is_watched(&self) -> bool {
        matches!(self.backing, Backing::Device(_))
    }
}

impl Allocation {
    pub fn pages(&self) -> Span {
        Span::at(self.span.start, self.span.len().next_multiple_of(PAGE))
    }

    /// Its pages and the unused one after them.
    pub fn room(&self) -> Span {
        Span::at(self.span.start, self.pages().len() + PAGE)
    }

    /// The blocks that `span`, a part of this allocation, touches.
    pub fn blocks(&self, span: Span) -> Span {
        let base = self.span.start;
        let (start, end) = (span.start - base, span.end - base);
        Span { start: base + (start - start % BLOCK), end: base + end.next_multiple_of(BLOCK) }
            .clip(self.pages())
    }
}

impl<D: Device, P: HostPages> State<D, P> {
    pub fn new(
        device: D,
        pages: P,
        small: &'static dyn UnmirroredMemory,
        addressing: Addressing,
        status: &'static Status,
        environment: &'static dyn crate::Environment,
    ) -> Self {
        let mut state = State {
            vacancies: Vacancies::new(pages.arena(), device.keeps_low_bits()),
            device,
            pages,
            small,
            addressing,
            status,
            environment,
            allocations: BTreeMap::new(),
            next_id: 0,
            unexposed: BTreeSet::new(),
            unsearched: BTreeSet::new(),
            segments: BTreeMap::new(),
            device_ranges: BTreeMap::new(),
            holes: Holes::default(),
            extents: SpanSet::default(),
            free_in_slabs: FreeList::default(),
            remapped: SpanSet::default(),
            wiped_on_fork: SpanSet::default(),
            open: SpanSet::default(),
            dirty: SpanSet::default(),
            whole: SpanSet::default(),
            kept_open: SpanSet::default(),
            holds: BTreeMap::new(),
            loans: Vec::new(),
            lent: SpanSet::default(),
            revealed: Vec::new(),
            pins: BTreeMap::new(),
            ahead: VecDeque::new(),
            habits: Vec::new(),
            missed_waits: 0,
            peek: None,
            changes: 0,
            last_fault: None,
            last_closer: 0,
            stalls: BTreeMap::new(),
            churn: BTreeMap::new(),
            writers: BTreeMap::new(),
            drained: false,
            reasons_given: BTreeSet::new(),
        };
        state.note_first_extent();
        state
    }

    /// The allocation whose pages hold `addr`, or end at it.
    pub fn allocation_at(&self, addr: HostAddr) -> Option<Allocation> {
        let (_, allocation) = self.allocations.range(..=addr).next_back()?;
        (addr <= allocation.pages().end).then_some(*allocation)
    }

    /// The mirrored allocation whose pages hold all of `span`.
    pub fn mirror_around(&self, span: Span) -> Option<Allocation> {
        self.allocation_at(span.start)
            .filter(|it| matches!(it.place, Place::Mirrored(_)) && it.pages().covers(span))
    }

    pub fn segment_at(&self, addr: HostAddr) -> Option<Segment> {
        let (_, segment) = self.segments.range(..=addr).next_back()?;
        segment.span.contains(addr).then_some(*segment)
    }

    pub fn segments_in(&self, span: Span) -> Vec<Segment> {
        let first = self.segment_at(span.start).map_or(span.start, |segment| segment.span.start);
        self.segments.range(first..span.end).map(|(_, segment)| *segment).collect()
    }

    pub fn segment_of(&self, allocation: &Allocation) -> Segment {
        self.segment_at(allocation.span.start).expect("an allocation lies in a segment")
    }

    pub fn members(&self, segment: Segment) -> impl Iterator<Item = Allocation> {
        self.allocations.range(segment.span.start..segment.span.end).map(|(_, member)| *member)
    }

    /// The allocations that have pages in `span`, each with those pages.
    pub fn allocations_in(&self, span: Span) -> Vec<(Allocation, Span)> {
        let first = self.allocation_at(span.start).map_or(span.start, |it| it.span.start);
        let parts =
            self.allocations.range(first..span.end).map(|(_, it)| (*it, it.pages().clip(span)));
        parts.filter(|(_, part)| !part.is_empty()).collect()
    }

    pub fn device_address(&self, addr: HostAddr) -> Option<DeviceAddr> {
        let allocation = self.allocation_at(addr)?;
        match allocation.place {
            Place::Mirrored(device) => Some(device + (addr - allocation.span.start)),
            Place::Unexposed | Place::Demoted => None,
        }
    }

    pub fn set_place(&mut self, allocation: Allocation, place: Place) {
        let start = allocation.span.start;
        self.allocations.insert(start, Allocation { place, ..allocation });
        if place == Place::Unexposed {
            self.unexposed.insert(start);
        } else {
            self.unexposed.remove(&start);
            self.kept_open.remove(allocation.room());
        }
    }

    pub fn set_backing(&mut self, segment: Segment, backing: Backing) {
        let old = self.segments.insert(segment.span.start, Segment { backing, ..segment });
        if let Some(Segment { backing: Backing::Device(pages), .. }) = old {
            self.device_ranges.remove(&pages.at);
            self.kept_open.remove(segment.span);
            self.stalls.remove(&segment.span.start);
            self.churn.remove(&segment.span.start);
            self.writers.remove(&segment.span.start);
            self.holes.note_unwatched(segment.span);
        }
        if let Backing::Device(pages) = backing {
            self.device_ranges.insert(pages.at, segment.body.len());
        }
    }

    /// Makes `span` Device, as far as the records go.
    pub fn forget(&mut self, span: Span) {
        self.open.remove(span);
        self.dirty.remove(span);
        self.whole.remove(span);
    }
}
