//! Finds the mirrored ranges that an MPI call's buffers cover, and holds them on the host.

use std::mem;

use super::entry::{Arg, Call};
use crate::boundary;
use crate::log::log_once;
use crate::runtime::access::{self, Access, Hold};

#[derive(Clone, Copy)]
pub struct Buffer {
    pub start: Arg,
    pub extent: Extent,
    pub access: Access,
}

#[derive(Clone, Copy)]
pub enum Extent {
    /// A count and a datatype, both of which are valid on every rank.
    Items { count: Arg, datatype: Arg },
    /// A size in an `MPI_Aint`.
    Bytes(Arg),
    /// It depends on the communicator, or its arguments may be garbage on this rank.
    Unknown,
}

/// With no length, the whole allocation.
#[derive(Clone, Copy)]
pub struct Range {
    start: u64,
    len: Option<u64>,
    access: Access,
}

impl Buffer {
    /// `None` unless the call uses mirrored memory through this buffer.
    pub fn mirrored(&self, call: &Call) -> Option<Range> {
        let base = call.word(self.start);
        // Under `MPI_BOTTOM`, which is null, the datatype has the addresses.
        if base != 0 && !access::is_mirrored(base) {
            return None;
        }
        let (offset, len) = match self.extent {
            Extent::Items { count, .. } if call.int(count) <= 0 => return None,
            Extent::Items { count, datatype } => call
                .extents(datatype)
                .and_then(|extents| extents.of(call.int(count)))
                .map_or((0, None), |(offset, len)| (offset, Some(len))),
            Extent::Bytes(size) => (0, Some(call.word(size))),
            Extent::Unknown => (0, None),
        };
        let start = base.wrapping_add_signed(offset);
        let range = Range { start, len, access: self.access };
        (len != Some(0) && access::is_mirrored(start)).then_some(range)
    }
}

/// The extent and the true extent of an MPI datatype.
#[derive(Default)]
pub struct Extents {
    /// From one item to the next.
    pub stride: i64,
    /// Where an item's bytes start, and how far they reach.
    pub offset: i64,
    pub len: i64,
}

impl Extents {
    /// The offset and the length of what one or more items cover.
    fn of(&self, count: i32) -> Option<(i64, u64)> {
        let last = self.stride.checked_mul(i64::from(count) - 1)?;
        let len = u64::try_from(self.len).ok()?.checked_add(last.unsigned_abs())?;
        Some((self.offset.checked_add(last.min(0))?, len))
    }
}

/// Ranges that stay on the host until this is dropped.
#[derive(Default)]
pub struct Holds(Vec<Hold>);

impl Holds {
    pub fn take(ranges: &[Range]) -> Holds {
        let hold = |&Range { start, len, access }: &Range| {
            let held = access::hold(start, len, access);
            held.inspect_err(|code| {
                log_once!(
                    Warn,
                    "managed memory at {start:#x} cannot be kept on the host for MPI (GPU error \
                     {code}), so a transfer may fail; use UTPX_MODE=HOST"
                );
            })
            .ok()
        };
        Holds(boundary::enter(|| ranges.iter().filter_map(hold).collect()))
    }
}

impl Drop for Holds {
    fn drop(&mut self) {
        boundary::enter(|| drop(mem::take(&mut self.0)));
    }
}

#[cfg(test)]
mod tests {
    use super::Extents;

    #[test]
    fn items_cover_from_the_lowest_byte_to_the_highest() {
        let forward = Extents { stride: 16, offset: 4, len: 8 };
        assert_eq!(forward.of(1), Some((4, 8)));
        assert_eq!(forward.of(3), Some((4, 40)));
        assert_eq!(Extents { stride: -16, ..forward }.of(3), Some((-28, 40)));
        assert_eq!(Extents { stride: i64::MAX, ..forward }.of(3), None);
    }
}
