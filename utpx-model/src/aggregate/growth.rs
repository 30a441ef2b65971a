//! Whether a process's live memory keeps rising.
//!
//! A leak raises the floor: the least that is live over a stretch of time. Temporaries do not, and
//! neither does a load at start-up. The floors are kept in a fixed number of buckets, which widen
//! as the process ages.

const MAX_BUCKETS: usize = 128;
const FIRST_WIDTH: u64 = 10_000_000;

/// A stretch is cut into this many spans, of which all but one must rise above the one before.
const SPANS: usize = 8;
const LEAST_NANOSECONDS: u64 = 1_000_000_000;
const LEAST_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Growth {
    /// The floor at the stretch's start, and what was live at its end.
    pub from_bytes: u64,
    pub to_bytes: u64,
    pub start: u64,
    pub end: u64,
}

#[derive(Default)]
pub struct Tracker {
    start: u64,
    width: u64,
    floors: Vec<u64>,
    live: u64,
    /// The time of the last rise, and what was live then. Teardown comes after it.
    last_rise: (u64, u64),
}

impl Tracker {
    /// From `time` on, `live` bytes are live.
    pub fn note(&mut self, time: u64, live: u64) {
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

    /// The longest stretch of steady growth, unless that ended longer ago than it had lasted.
    pub fn judge(&self, now: u64) -> Option<Growth> {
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
                && floors[SPANS - 1].saturating_sub(from_bytes) >= LEAST_BYTES
                && to_bytes > from_bytes
                && end - start >= LEAST_NANOSECONDS.max(now.saturating_sub(end));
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
    fn judged(tenths: u64, live: impl Fn(u64) -> u64) -> Option<Growth> {
        let mut tracker = Tracker::default();
        for tenth in 0..tenths {
            tracker.note(tenth * TENTH, live(tenth) * MIB);
            tracker.note(tenth * TENTH + 1, (live(tenth) + 500) * MIB);
            tracker.note(tenth * TENTH + 2, live(tenth) * MIB);
        }
        tracker.note(tenths * TENTH, 0);
        tracker.judge(tenths * TENTH)
    }

    #[test]
    fn a_leak_shows_under_larger_temporaries_and_after_a_teardown() {
        let growth = judged(600, |tenth| 1000 + tenth).unwrap();
        assert!(growth.end - growth.start > 450 * TENTH, "{growth:?}");
        assert!((1000 * MIB..1150 * MIB).contains(&growth.from_bytes), "{growth:?}");
    }

    #[test]
    fn a_leak_that_begins_late_shows() {
        assert!(judged(6000, |tenth| 1000 + tenth.saturating_sub(5000)).is_some());
    }

    #[test]
    fn a_plateau_a_warm_up_a_sawtooth_and_a_moment_are_no_growth() {
        assert_eq!(judged(600, |_| 1000), None);
        assert_eq!(judged(600, |tenth| tenth.min(100)), None);
        assert_eq!(judged(600, |tenth| tenth % 7), None);
        assert_eq!(judged(9, |tenth| tenth * 100), None);
        assert_eq!(Tracker::default().judge(0), None);
    }
}
