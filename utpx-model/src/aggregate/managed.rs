//! Counts the launches that could use managed memory, before and after a prefetch.

use crate::report::ManagedLaunches;

#[derive(Clone, Copy, Default)]
pub struct PrefetchTracker {
    usage: ManagedLaunches,
    launches: u64,
    /// Stays set until no managed memory is left.
    prefetched: bool,
}

impl PrefetchTracker {
    /// Accounts for the launches since the last step, up to a total of `launches`.
    pub fn advance(&mut self, launches: u64, has_managed_memory: bool) {
        let new = launches.saturating_sub(self.launches);
        self.launches += new;
        match (has_managed_memory, self.prefetched) {
            (true, false) => self.usage.before_prefetch += new,
            (true, true) => self.usage.after_prefetch += new,
            (false, _) => self.prefetched = false,
        }
    }

    pub fn prefetch(&mut self) {
        self.prefetched = true;
    }

    pub fn usage(&self) -> ManagedLaunches {
        self.usage
    }
}
