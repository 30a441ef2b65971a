//! When to read KFD's counters for a process, and which readings to record.
//!
//! The counters vanish when the process exits, and nothing warns of that. So they are read from its
//! first launch with managed memory: often at first, for a short program's sake, and then each second.

use utpx_model::aggregate::SETTLING_NANOSECONDS;
use utpx_model::recorded::Paging;

const FIRST_INTERVAL: u64 = 5_000_000;
const LONGEST_INTERVAL: u64 = 1_000_000_000;
/// A reading that shows no change still tells that the pages have had time to move, for this long.
const REPEAT_NANOSECONDS: u64 = 2 * (SETTLING_NANOSECONDS + LONGEST_INTERVAL);

#[derive(Default)]
pub struct PagingSchedule {
    next: u64,
    interval: u64,
    /// The last reading that differed from the one before.
    changed: Option<Paging>,
}

impl PagingSchedule {
    pub fn is_due(&self, now: u64) -> bool {
        now >= self.next
    }

    pub fn note_attempt(&mut self, now: u64) {
        self.interval = (2 * self.interval).clamp(FIRST_INTERVAL, LONGEST_INTERVAL);
        self.next = now + self.interval;
    }

    /// Whether the reading is worth recording.
    pub fn accepts(&mut self, reading: Paging) -> bool {
        let same = self.changed.filter(|it| Paging { time: reading.time, ..*it } == reading);
        let changed = self.changed.insert(same.unwrap_or(reading));
        reading.time.saturating_sub(changed.time) <= REPEAT_NANOSECONDS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readings_thin_out_and_an_idle_process_stops_adding_to_the_recording() {
        let (mut schedule, mut read, mut recorded) = (PagingSchedule::default(), 0, 0);
        for time in (0..60_000).map(|milliseconds| milliseconds * 1_000_000) {
            if schedule.is_due(time) {
                schedule.note_attempt(time);
                read += 1;
                recorded += u32::from(schedule.accepts(Paging { time, ..Paging::default() }));
            }
        }
        assert_eq!((read, recorded), (67, 11));
        assert!(schedule.accepts(Paging { time: 1 << 40, launches: 1, ..Paging::default() }));
    }
}
