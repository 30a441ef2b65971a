//! Whether launches that could use managed memory came after a prefetch.

/// Launches of kernels and graphs that were made while managed memory was allocated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ManagedUse {
    pub before_prefetch: u64,
    pub after_prefetch: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Tracker {
    usage: ManagedUse,
    launches: u64,
    /// Holds until no managed memory is left.
    prefetched: bool,
}

impl Tracker {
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

    pub fn usage(&self) -> ManagedUse {
        self.usage
    }
}
