//! Host memory that advice has made accessible to a GPU, as ROCm 7's C++ stdpar does with its heap.
//! Kernels reach it as they do managed memory.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::report::Usage;

const MAX_LIVE: usize = 1 << 16;

/// No two blocks overlap.
#[derive(Default)]
pub struct AdvisedBlocks {
    /// Each block's start and end.
    live: BTreeMap<u64, u64>,
    usage: Usage,
}

impl AdvisedBlocks {
    /// Advice on a part of a block changes nothing. Otherwise the blocks in the way have been freed.
    pub fn grant(&mut self, range: Range<u64>) {
        if range.is_empty() || self.containing(range.start).is_some_and(|it| range.end <= it.end) {
            return;
        }
        let first = self.containing(range.start).map_or(range.start, |it| it.start);
        for (start, end) in self.live.extract_if(first..range.end, |_, _| true) {
            self.usage.remove(end - start);
        }
        if self.live.len() < MAX_LIVE {
            self.live.insert(range.start, range.end);
            self.usage.add(range.end - range.start);
        }
    }

    /// Removes and returns the block that starts at `address`, if `bytes` covers it.
    pub fn revoke(&mut self, address: u64, bytes: u64) -> Option<Range<u64>> {
        let end = *self.live.get(&address).filter(|&end| end - address <= bytes)?;
        self.live.remove(&address);
        self.usage.remove(end - address);
        Some(address..end)
    }

    pub fn clear(&mut self) {
        for (start, end) in std::mem::take(&mut self.live) {
            self.usage.remove(end - start);
        }
    }

    pub fn containing(&self, address: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.live.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }
}
