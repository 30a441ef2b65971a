//! Typed addresses, so that a byte's host, alias and device addresses cannot be mixed up.

use std::fmt;
use std::ops::{Add, Sub};

/// The size of a pointer.
pub const WORD: u64 = size_of::<u64>() as u64;
pub const PAGE: u64 = 4096;
/// The unit of a fault and of a partial copy, counted from an allocation's start.
pub const BLOCK: u64 = 64 << 10;
/// Device pages come in multiples of this, at addresses that are multiples of it. It is also the size
/// of a huge page on the host.
pub const GRANULE: u64 = 2 << 20;
/// An arena that grows with use does so in multiples of this. NVIDIA's driver reserves addresses in
/// such units, and gives what is left of one to the program.
pub const EXTENT: u64 = 32 << 20;

macro_rules! address {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u64);

        impl Add<u64> for $name {
            type Output = Self;
            fn add(self, bytes: u64) -> Self {
                Self(self.0 + bytes)
            }
        }

        impl Sub for $name {
            type Output = u64;
            fn sub(self, earlier: Self) -> u64 {
                self.0 - earlier.0
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }
    };
}

address! {
    /// An address as the program knows it.
    HostAddr
}
address! {
    /// An address of device pages.
    DeviceAddr
}
address! {
    /// An address in the alias: the agent's second, always accessible, mapping of the host pages.
    AliasAddr
}

impl HostAddr {
    pub fn page(self) -> Span {
        Span::at(HostAddr(self.0 - self.0 % PAGE), PAGE)
    }
}

/// The host addresses from `start` up to, but not including, `end`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub start: HostAddr,
    pub end: HostAddr,
}

impl Span {
    pub const EMPTY: Span = Span { start: HostAddr(0), end: HostAddr(0) };

    /// Lengths come from the program, so one that would wrap stops at the last address.
    pub fn at(start: HostAddr, len: u64) -> Span {
        Span { start, end: HostAddr(start.0.saturating_add(len)) }
    }

    pub fn len(self) -> u64 {
        self.end - self.start
    }

    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    pub fn contains(self, addr: HostAddr) -> bool {
        self.start <= addr && addr < self.end
    }

    pub fn covers(self, other: Span) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub fn overlaps(self, other: Span) -> bool {
        !self.clip(other).is_empty()
    }

    /// The part within `bounds`, which may be empty.
    pub fn clip(self, bounds: Span) -> Span {
        let start = self.start.max(bounds.start);
        Span { start, end: self.end.min(bounds.end).max(start) }
    }

    /// The whole units within it, which may be none.
    pub fn shrink_to(self, unit: u64) -> Span {
        let start = HostAddr(self.start.0.next_multiple_of(unit));
        Span { start, end: HostAddr(self.end.0 - self.end.0 % unit).max(start) }
    }

    /// The whole units around it.
    pub fn grow_to(self, unit: u64) -> Span {
        let start = HostAddr(self.start.0 - self.start.0 % unit);
        Span { start, end: HostAddr(self.end.0.next_multiple_of(unit)) }
    }

    /// Consecutive pieces of at most `len` bytes.
    pub fn pieces(self, len: u64) -> impl Iterator<Item = Span> {
        (0..self.len().div_ceil(len)).map(move |i| Span::at(self.start + i * len, len).clip(self))
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}..{:?}", self.start, self.end)
    }
}
