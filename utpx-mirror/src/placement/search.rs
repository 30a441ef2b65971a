//! Under `rewrite`: whether the search for stored pointers costs more than the mirrors are worth.
//!
//! Memory on the host changes without faults, so each launch that leads to it must read it again.
//! Only the absence of mirrors makes that needless. So each search runs up a debt, in bytes read, and
//! two things repay it: time spent outside searches, and the mirrors that kernels are given. The debt
//! grows only while searching takes over a fifth of the time and outweighs those mirrors.
//!
//! Launches search under a shared lock, so this has a lock of its own, under which none is taken.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

/// A search of this size takes about as long as a launch, and is not charged.
pub const FREE_BYTES: u64 = 64 << 10;
/// About 15 ms of searching.
pub const MAX_DEBT: u64 = 128 << 20;
/// However large the searches are, it takes more than this many to exhaust the budget.
pub const MIN_SEARCHES: u64 = 8;
/// Searching may add a quarter to the time spent otherwise.
const TIME_PER_SEARCH_TIME: u128 = 4;
/// A kernel reads this many bytes over a fast PCIe link in the time that a search reads one.
const LINK_BYTES_PER_SEARCH_BYTE: u64 = 4;

#[derive(Clone, Copy)]
pub struct Search {
    pub bytes: u64,
    pub start: Instant,
    pub end: Instant,
}

#[derive(Default)]
pub struct SearchBudget {
    /// As of the end of `last`. It changes only under that one's lock.
    debt: AtomicU64,
    /// The last search that was charged.
    last: Mutex<Option<Search>>,
    is_unlimited: AtomicBool,
}

impl SearchBudget {
    pub fn charge(&self, search: Search) {
        if search.bytes > FREE_BYTES && !self.is_unlimited.load(Ordering::Relaxed) {
            let mut last = self.lock();
            let earlier = last.map_or(0, |last| self.debt_at(last, search.start));
            self.debt.store(earlier + search.bytes - FREE_BYTES, Ordering::Relaxed);
            *last = Some(search);
        }
    }

    #[inline]
    pub fn has_debt(&self) -> bool {
        self.debt.load(Ordering::Relaxed) != 0
    }

    /// A kernel is given mirrors of this size, which it would otherwise read over PCIe.
    pub fn credit(&self, bytes: u64) {
        let _last = self.lock();
        let debt = self.debt.load(Ordering::Relaxed);
        self.debt.store(debt.saturating_sub(bytes / LINK_BYTES_PER_SEARCH_BYTE), Ordering::Relaxed);
    }

    pub fn forgive(&self) {
        self.credit(u64::MAX);
    }

    /// From now on the budget is never exhausted.
    pub fn lift(&self) {
        if !self.is_unlimited.swap(true, Ordering::Relaxed) {
            self.forgive();
        }
    }

    pub fn is_exhausted(&self, now: impl FnOnce() -> Instant) -> bool {
        let is_over =
            |last: Search| self.debt_at(last, now()) > MAX_DEBT.max(MIN_SEARCHES * last.bytes);
        self.debt.load(Ordering::Relaxed) > MAX_DEBT
            && !self.is_unlimited.load(Ordering::Relaxed)
            && self.lock().is_some_and(is_over)
    }

    /// Time is turned into bytes at the speed of the last search.
    fn debt_at(&self, last: Search, now: Instant) -> u64 {
        let [idle, busy] = [now - last.end, last.end - last.start].map(|time| time.as_nanos());
        let repaid = u128::from(last.bytes) * idle / (TIME_PER_SEARCH_TIME * busy).max(1);
        self.debt.load(Ordering::Relaxed).saturating_sub(repaid.try_into().unwrap_or(u64::MAX))
    }

    fn lock(&self) -> MutexGuard<'_, Option<Search>> {
        self.last.lock().expect("a panic ends the process")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MIB: u64 = 1 << 20;
    const SEARCH_TIME: Duration = Duration::from_millis(1);

    /// How many launches it takes to exhaust a budget, if 10,000 do.
    fn launches(bytes: u64, pause: Duration, given: u64) -> Option<u64> {
        let (budget, mut start) = (SearchBudget::default(), Instant::now());
        (1..10_000).find(|_| {
            let end = start + SEARCH_TIME;
            budget.credit(given);
            budget.charge(Search { bytes, start, end });
            start = end + pause;
            budget.is_exhausted(|| end)
        })
    }

    #[test]
    fn repeated_searches_exhaust_it_and_a_few_huge_ones_do_not() {
        assert_eq!(launches(FREE_BYTES + MIB, Duration::ZERO, 0), Some(MAX_DEBT / MIB + 1));
        assert_eq!(launches(4 * MAX_DEBT, Duration::ZERO, 0), Some(MIN_SEARCHES + 1));
        assert_eq!(launches(FREE_BYTES, Duration::ZERO, 0), None);
    }

    #[test]
    fn searches_may_take_a_fifth_of_the_time() {
        assert_eq!(launches(8 * MIB, 4 * SEARCH_TIME, 0), None);
        assert!(launches(8 * MIB, 3 * SEARCH_TIME, 0).is_some());
    }

    #[test]
    fn large_mirrors_in_use_pay_for_the_search() {
        assert_eq!(launches(8 * MIB, Duration::ZERO, 32 * MIB), None);
        assert!(launches(8 * MIB, Duration::ZERO, 24 * MIB).is_some());
    }

    #[test]
    fn it_recovers_once_the_searches_stop() {
        let (budget, start) = (SearchBudget::default(), Instant::now());
        let end = start + SEARCH_TIME;
        (0..=MIN_SEARCHES).for_each(|_| budget.charge(Search { bytes: MAX_DEBT, start, end }));
        assert!(budget.is_exhausted(|| end) && !budget.is_exhausted(|| end + 5 * SEARCH_TIME));
    }
}
