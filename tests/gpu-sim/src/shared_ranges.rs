//! Host ranges that are shared with the GPU under AMD's rules, which are looser than CUDA's
//! registration: ranges may overlap, and the program may unmap one without telling the driver.

use std::sync::Arc;

use crate::bytes::{CpuAddress, PAGE};
use crate::{Kind, Region};

#[derive(Default)]
pub(crate) struct SharedRanges {
    /// Oldest first.
    regions: Vec<Arc<Region>>,
}

impl SharedRanges {
    pub fn add(&mut self, region: Region) -> u64 {
        let start = region.start;
        self.regions.push(Arc::new(region));
        start
    }

    /// Removes a range that starts at this CPU address. Of several, it removes the shortest, so
    /// that no other user loses access. There is none if [`Self::forget`] has dropped it.
    pub fn remove(&mut self, start: CpuAddress) {
        let here = |region: &Region| {
            region.kind == Kind::Registered && region.bytes_at(region.start) == start
        };
        let candidates = self.regions.iter().enumerate().filter(|(_, region)| here(region));
        if let Some((index, _)) = candidates.min_by_key(|(_, region)| region.len) {
            self.regions.remove(index);
        }
    }

    /// Drops the ranges that overlap a new mapping, since they must have been unmapped.
    pub fn forget(&mut self, start: u64, len: u64) {
        self.regions.retain(|region| region.end() <= start || start + len <= region.start);
    }

    pub fn covering(&self, start: u64, len: u64) -> Option<&Arc<Region>> {
        self.regions.iter().rfind(|region| region.covers(start, len))
    }
}

/// The program's pages under a range, if it has any there. Like a GPU page fault, this
/// populates them.
pub(crate) fn pageable(start: u64, len: u64) -> Option<Region> {
    let first = start - start % PAGE;
    let len = start.checked_add(len)?.checked_next_multiple_of(PAGE)? - first;
    Some(Region::on_host(Kind::Pageable, CpuAddress::if_mapped(first, len)?, len, None, None))
}
