//! Detects live memory that keeps rising.
//!
//! A leak raises the floor: the minimum of the live bytes over an interval. Temporaries do not, and
//! neither does loading data at start-up. The floors are kept in a fixed number of buckets, which
//! widen as the process ages.

use crate::report::Growth;

const MAX_BUCKETS: usize = 128;
const FIRST_WIDTH: u64 = 10_000_000;

/// An interval is cut into this many spans. With at most one exception, each must have a higher
/// floor than the one before.
const SPANS: usize = 8;
const MIN_NANOSECONDS: u64 = 1_000_000_000;
const MIN_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct GrowthDetector {
    start: u64,
    width: u64,
    floors: Vec<u64>,
    live: u64,
    /// The time of the last rise, and what was live then. Teardown comes after it.
    last_rise: (u64, u64),
}

impl GrowthDetector {
    /// From `time` on, `live` bytes are live.
    pub fn record(&mut self, time: u64, live: u64) {
        if self.floors.is_empty() {
            (self.start, self.width) = (time, FIRST_WIDTH);
        }
        while self.bucket(time) >= MAX_BUCKETS {
            self.floors = self.floors.chunks(2).map(floor).collect();
            self.width *= 2;
        }
        let bucket = self.bucket(time);
        self.floors.resize(self.floors.len().max(bucket + 1), self.live);
        self.floors[bucket] = self.floors[bucket].min(live);
        if live > self.live {
            self.last_rise = (time, live);
        }
        self.live = live;
    }

    /// The longest interval of steady growth, unless it ended longer ago than it had lasted.
    pub fn detect(&self, now: u64) -> Option<Growth> {
        let (end, to_bytes) = self.last_rise;
        let until = self.floors.get(..self.bucket(end))?;
        (1..=until.len() / SPANS).rev().find_map(|span| {
            let first = until.len() - span * SPANS;
            let floors: Vec<_> = until[first..].chunks(span).map(floor).collect();
            let rises = floors.windows(2).filter(|pair| pair[1] > pair[0]).count();
            // The first span may hold a start-up, which is no part of the growth.
            let from_bytes = floors[1];
            let start = self.start + (first + span) as u64 * self.width;
            let is_steady = rises >= SPANS - 2
                && floors[SPANS - 1].saturating_sub(from_bytes) >= MIN_BYTES
                && to_bytes > from_bytes
                && end - start >= MIN_NANOSECONDS.max(now.saturating_sub(end));
            is_steady.then_some(Growth { from_bytes, to_bytes, start, end })
        })
    }

    fn bucket(&self, time: u64) -> usize {
        time.saturating_sub(self.start).checked_div(self.width).unwrap_or(0) as usize
    }
}

fn floor(buckets: &[u64]) -> u64 {
    buckets.iter().copied().min().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const TENTH: u64 = 100_000_000;

    /// `live` gives the MiB at each tenth of a second. A large temporary comes and goes in each.
    fn detected(tenths: u64, live: impl Fn(u64) -> u64) -> Option<Growth> {
        let mut detector = GrowthDetector::default();
        for tenth in 0..tenths {
            detector.record(tenth * TENTH, live(tenth) * MIB);
            detector.record(tenth * TENTH + 1, (live(tenth) + 500) * MIB);
            detector.record(tenth * TENTH + 2, live(tenth) * MIB);
        }
        detector.record(tenths * TENTH, 0);
        detector.detect(tenths * TENTH)
    }

    #[test]
    fn a_leak_shows_under_larger_temporaries_and_after_a_teardown() {
        let growth = detected(600, |tenth| 1000 + tenth).unwrap();
        assert!(growth.end - growth.start > 450 * TENTH, "{growth:?}");
        assert!((1000 * MIB..1150 * MIB).contains(&growth.from_bytes), "{growth:?}");
    }

    #[test]
    fn a_leak_that_begins_late_shows() {
        assert!(detected(6000, |tenth| 1000 + tenth.saturating_sub(5000)).is_some());
    }

    #[test]
    fn a_plateau_a_warm_up_a_sawtooth_and_a_moment_are_no_growth() {
        assert_eq!(detected(600, |_| 1000), None);
        assert_eq!(detected(600, |tenth| tenth.min(100)), None);
        assert_eq!(detected(600, |tenth| tenth % 7), None);
        assert_eq!(detected(9, |tenth| tenth * 100), None);
        assert_eq!(GrowthDetector::default().detect(0), None);
    }
}
