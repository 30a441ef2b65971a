//! Estimates live managed memory from calls without a return probe, assuming that they succeeded.
//!
//! The address of such an allocation is unknown, so any free is assumed to release the largest.

use std::collections::BinaryHeap;

use crate::report::Usage;

const MAX_LIVE: usize = 1 << 20;

#[derive(Default)]
pub struct UnconfirmedAllocations {
    sizes: BinaryHeap<u64>,
    usage: Usage,
}

impl UnconfirmedAllocations {
    pub fn add(&mut self, bytes: u64) {
        // No such request succeeds, and the sum of the others cannot overflow.
        if (1..u64::MAX / MAX_LIVE as u64).contains(&bytes) && self.sizes.len() < MAX_LIVE {
            self.sizes.push(bytes);
            self.usage.add(bytes);
        }
    }

    pub fn free(&mut self) {
        self.sizes.pop().into_iter().for_each(|bytes| self.usage.remove(bytes));
    }

    pub fn clear(&mut self) {
        self.sizes.drain().for_each(|bytes| self.usage.remove(bytes));
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }
}
