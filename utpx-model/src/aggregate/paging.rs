//! Tells from KFD's counters where the managed memory was during the launches between two readings.

use crate::recorded::{PageCounts, Paging};
use crate::report::Migration;

/// KFD counts the host's pages.
const PAGE_BYTES: u64 = 4096;

/// A launch or a prefetch only queues work, so its pages may move this much later.
pub const SETTLING_NANOSECONDS: u64 = 1_000_000_000;

#[derive(Default)]
pub struct PagingTracker {
    last: Option<PageCounts>,
    /// The launches up to the last reading.
    launches: u64,
    on_device: u64,
    on_host: u64,
    /// The time of a reading, and how many launches before it are in neither count.
    settling: Option<(u64, u64)>,
}

impl PagingTracker {
    /// `launches` are all those that had managed memory, of which `live_bytes` are left.
    pub fn read(&mut self, Paging { time, counts, .. }: Paging, launches: u64, live_bytes: u64) {
        // An exec starts the counters afresh.
        let earlier = self.last.replace(counts).filter(|it| it.pages_in <= counts.pages_in);
        // What was there at the earlier reading, and what has come since.
        let pages = counts.pages_in.saturating_sub(earlier.map_or(0, |it| it.pages_out));
        self.launches = self.launches.max(launches);
        if pages.saturating_mul(PAGE_BYTES) > live_bytes / 2 {
            (self.on_device, self.settling) = (self.launches - self.on_host, None);
            return;
        }
        let is_settled = |it: &mut (u64, u64)| time.saturating_sub(it.0) >= SETTLING_NANOSECONDS;
        self.on_host += self.settling.take_if(is_settled).map_or(0, |(_, launches)| launches);
        if self.unsettled() != 0 {
            self.settling.get_or_insert((time, self.unsettled()));
        }
    }

    pub fn migration(&self) -> Option<Migration> {
        self.last.map(|PageCounts { faults, pages_in, pages_out }| Migration {
            faults,
            bytes_in: pages_in.saturating_mul(PAGE_BYTES),
            bytes_out: pages_out.saturating_mul(PAGE_BYTES),
            launches_on_device: self.on_device,
            launches_on_host: self.on_host,
            launches_unsettled: self.unsettled(),
        })
    }

    fn unsettled(&self) -> u64 {
        self.launches - self.on_device - self.on_host
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The launches on the device, on the host and unsettled, for 100 pages of managed memory. A
    /// reading is its tenths of a second, the launches, and the pages in and out.
    fn launches(readings: &[[u64; 4]]) -> [u64; 3] {
        let mut tracker = PagingTracker::default();
        for &[tenths, launches, pages_in, pages_out] in readings {
            let counts = PageCounts { faults: 0, pages_in, pages_out };
            tracker.read(
                Paging { time: tenths * 100_000_000, launches, counts },
                launches,
                100 * PAGE_BYTES,
            );
        }
        let it = tracker.migration().unwrap();
        [it.launches_on_device, it.launches_on_host, it.launches_unsettled]
    }

    #[test]
    fn launches_count_as_on_the_host_only_once_their_pages_have_had_time_to_move() {
        assert_eq!(launches(&[[0, 5, 0, 0], [9, 7, 10, 0]]), [0, 0, 7]);
        assert_eq!(launches(&[[0, 5, 0, 0], [9, 7, 10, 0], [10, 8, 10, 0]]), [0, 5, 3]);
        assert_eq!(launches(&[[0, 5, 0, 0], [9, 7, 10, 0], [10, 8, 100, 0]]), [8, 0, 0]);
    }

    #[test]
    fn pages_that_go_back_are_on_the_host_until_they_come_again() {
        let returned = [[0, 1, 100, 0], [1, 2, 100, 100], [2, 30, 100, 100], [12, 30, 100, 100]];
        assert_eq!(launches(&returned), [2, 28, 0]);
        assert_eq!(
            launches(&[[0, 1, 100, 100], [10, 9, 900, 900], [20, 20, 2000, 2000]]),
            [20, 0, 0]
        );
    }
}
