//! A copy of managed memory for a child that is about to be forked.
//!
//! The arena is shared memory, and half of its contents may be on the device, so a child cannot
//! inherit it. Most children only `exec`, and none must make a fork slow or wait for the GPU, so the
//! copy has a limit.

use super::state::{Allocation, Place, State};
use super::{Device, HostPages, Mirror};
use crate::addr::HostAddr;

const MAX_SNAPSHOT: u64 = 64 << 20;

impl<D: Device, P: HostPages> Mirror<D, P> {
    /// The start and the contents of as many allocations as fit, smallest first.
    pub fn snapshot(&self) -> Vec<(HostAddr, Vec<u64>)> {
        let _exclusive = self.gate.exclusive();
        let is_busy = self.gate.device().is_busy();
        self.gate.write(|state| {
            let mut allocations: Vec<_> = state.allocations.values().copied().collect();
            allocations.sort_by_key(|allocation| allocation.span.len());
            let mut total = 0;
            (allocations.into_iter())
                .take_while(|allocation| {
                    total += allocation.pages().len();
                    total <= MAX_SNAPSHOT
                })
                .filter_map(|it| Some((it.span.start, state.contents(it, is_busy)?)))
                .collect()
        })
    }
}

impl<D: Device, P: HostPages> State<D, P> {
    /// Pages that are downloaded for this stay closed.
    fn contents(&mut self, allocation: Allocation, is_busy: bool) -> Option<Vec<u64>> {
        let pages = allocation.pages();
        if matches!(allocation.place, Place::Mirrored(_)) && !self.open.covers(pages) {
            if is_busy || !self.loans.is_empty() {
                return None;
            }
            self.download(&self.open.gaps(pages)).ok()?;
        }
        let index = |addr: HostAddr| (addr - pages.start) as usize / size_of::<u64>();
        let mut words = vec![0; index(pages.end)];
        for run in self.pages.present(pages).ok()? {
            self.pages.read(run.start, &mut words[index(run.start)..index(run.end)]);
        }
        Some(words)
    }
}
