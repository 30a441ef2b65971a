//! Host memory that the GPU may use on AMD's terms, which are looser than a registration's: ranges
//! may overlap, and the program may unmap one without a word.

use std::sync::Arc;

use crate::bytes::{CpuAddress, PAGE};
use crate::{Kind, Region};

#[derive(Default)]
pub(crate) struct Loans {
    /// Oldest first.
    regions: Vec<Arc<Region>>,
}

impl Loans {
    pub fn add(&mut self, region: Region) -> u64 {
        let start = region.start;
        self.regions.push(Arc::new(region));
        start
    }

    /// Ends a loan that starts at this address of the CPU's. Of several, it ends the shortest, so
    /// that no borrower loses anything. There is none if it has been forgotten.
    pub fn end(&mut self, start: CpuAddress) {
        let here = |region: &Region| {
            region.kind == Kind::Registered && region.bytes_at(region.start) == start
        };
        let candidates = self.regions.iter().enumerate().filter(|(_, region)| here(region));
        if let Some((index, _)) = candidates.min_by_key(|(_, region)| region.len) {
            self.regions.remove(index);
        }
    }

    /// Drops the loans in a range that has just been mapped anew, so must have been unmapped.
    pub fn forget(&mut self, start: u64, len: u64) {
        self.regions.retain(|region| region.end() <= start || start + len <= region.start);
    }

    pub fn covering(&self, start: u64, len: u64) -> Option<&Arc<Region>> {
        self.regions.iter().rfind(|region| region.covers(start, len))
    }
}

/// The program's pages under a range, if it has any there. Like a GPU's own fault, this brings
/// them in.
pub(crate) fn pageable(start: u64, len: u64) -> Option<Region> {
    let first = start - start % PAGE;
    let len = start.checked_add(len)?.checked_next_multiple_of(PAGE)? - first;
    Some(Region::on_host(Kind::Pageable, CpuAddress::if_mapped(first, len)?, len, None, None))
}
