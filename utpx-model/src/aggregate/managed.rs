//! Counts the launches that could use managed memory, before and after a prefetch.

use crate::report::ManagedLaunches;

/// A process's managed memory, at some time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Managed {
    None,
    Some,
    /// Over half of its bytes were last prefetched to a GPU.
    MostlyPrefetched,
}

#[derive(Clone, Copy, Default)]
pub struct PrefetchTracker {
    usage: ManagedLaunches,
    mostly_prefetched: u64,
    launches: u64,
    /// Stays set until no managed memory is left.
    prefetched: bool,
}

impl PrefetchTracker {
    /// Accounts for the launches since the last step, up to a total of `launches`.
    pub fn advance(&mut self, launches: u64, managed: Managed) {
        let new = launches.saturating_sub(self.launches);
        self.launches += new;
        match (managed, self.prefetched) {
            (Managed::None, _) => self.prefetched = false,
            (_, false) => self.usage.before_prefetch += new,
            (_, true) => self.usage.after_prefetch += new,
        }
        if managed == Managed::MostlyPrefetched {
            self.mostly_prefetched += new;
        }
    }

    pub fn prefetch(&mut self) {
        self.prefetched = true;
    }

    pub fn usage(&self) -> ManagedLaunches {
        self.usage
    }

    /// The launches that were made with [`Managed::MostlyPrefetched`].
    pub fn mostly_prefetched(&self) -> u64 {
        self.mostly_prefetched
    }
}
