//! An allocation and a segment, as the heap records them.

use crate::addr::{BLOCK, DeviceAddr, PAGE, Span};

#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    /// The bytes that the program asked for.
    pub span: Span,
    pub id: u64,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The GPU has not been given its address. It is plain host memory, and is never closed.
    Unexposed,
    /// It has device pages, from this address.
    Mirrored(DeviceAddr),
    /// The GPU uses its host pages.
    Demoted,
}

impl Allocation {
    pub fn is_mirrored(&self) -> bool {
        matches!(self.place, Place::Mirrored(_))
    }

    pub fn pages(&self) -> Span {
        Span::at(self.span.start, self.span.len().next_multiple_of(PAGE))
    }

    /// Its pages and the guard page after them.
    pub fn with_guard(&self) -> Span {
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

/// Whole granules that get device pages, or are demoted, together: one large allocation, or a
/// slab of small ones.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub span: Span,
    /// The part that allocations can occupy, and that the GPU must therefore reach.
    pub body: Span,
    pub backing: Backing,
}

/// What the GPU finds at a segment's addresses.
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

    pub fn device_pages(&self) -> Option<DevicePages> {
        match self.backing {
            Backing::Reserved(pages) | Backing::Device(pages) => Some(pages),
            Backing::None | Backing::Host => None,
        }
    }
}
