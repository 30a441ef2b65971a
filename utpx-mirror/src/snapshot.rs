//! A copy of managed memory for a child that is about to be forked.
//!
//! The arena is shared memory, and half of its contents may be on the device, so a child cannot
//! inherit it. Most children only `exec`, and none must make a fork slow or wait for the GPU, so the
//! copy has a limit, and what cannot be had at once is left out.

use std::thread::sleep;
use std::time::Duration;

use super::state::{Allocation, Place, State};
use super::{Access, Device, HostPages, Mirror};
use crate::addr::{HostAddr, Span};

const MAX_SNAPSHOT: u64 = 32 << 20;
/// How long to wait for a lock.
const PATIENCE_MS: usize = 50;

impl<D: Device, P: HostPages> Mirror<D, P> {
    /// Whether a snapshot has zeros in place of `span`.
    pub fn wipe_on_fork(&self, span: Span, wipes: bool) {
        self.gate.write(|state| {
            if wipes { state.wiped_on_fork.insert(span) } else { state.wiped_on_fork.remove(span) }
        });
    }

    /// Brings what `snapshot` would copy to the host, unless the GPU is in use.
    pub fn fetch_for_snapshot(&self) {
        let idle =
            patiently(|| self.gate.try_exclusive()).filter(|_| !self.gate.device().is_busy());
        let Some(exclusive) = idle else { return };
        // After an error the pages are not open, and the child goes without them.
        let _ = self.gate.change(&exclusive, |state| {
            let mut mirrors = state.smallest().into_iter().filter(Allocation::is_mirrored);
            mirrors.try_for_each(|mirror| state.open_for(mirror.pages(), Access::Read))
        });
    }

    /// Copies the allocations that the host has into zeroed memory from `allocate`. It makes no call
    /// of the GPU's library, which may have locked itself for the fork.
    pub fn snapshot<B: AsMut<[u64]>>(
        &self,
        allocate: impl Fn(u64) -> Option<B>,
    ) -> Vec<(HostAddr, B)> {
        let Some(state) = patiently(|| self.gate.try_read()) else { return Vec::new() };
        let copy = |span: Span| {
            let mut copy = allocate(span.len())?;
            let index = |addr: HostAddr| (addr - span.start) as usize / size_of::<u64>();
            let present = state.pages.present(span).ok()?;
            for run in present.into_iter().flat_map(|run| state.wiped_on_fork.gaps(run)) {
                state.pages.read(run.start, &mut copy.as_mut()[index(run.start)..index(run.end)]);
            }
            Some((span.start, copy))
        };
        (state.smallest().into_iter())
            .filter(|it| !it.is_mirrored() || state.open.covers(it.pages()))
            // The program's own mappings are inherited as any other.
            .flat_map(|it| state.remapped.gaps(it.pages()))
            .filter_map(copy)
            .collect()
    }
}

impl<D: Device, P: HostPages> State<D, P> {
    /// As many allocations as a snapshot has room for.
    fn smallest(&self) -> Vec<Allocation> {
        let mut allocations: Vec<_> = self.allocations.values().copied().collect();
        allocations.sort_by_key(|allocation| allocation.span.len());
        let mut total = 0;
        allocations.retain(|allocation| {
            total += allocation.pages().len();
            total <= MAX_SNAPSHOT
        });
        allocations
    }
}

impl Allocation {
    fn is_mirrored(&self) -> bool {
        matches!(self.place, Place::Mirrored(_))
    }
}

fn patiently<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    (0..PATIENCE_MS).find_map(|_| {
        attempt().or_else(|| {
            sleep(Duration::from_millis(1));
            None
        })
    })
}
