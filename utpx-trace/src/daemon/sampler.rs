//! Takes the probes out of the launch functions while they would cost something, and estimates the
//! launches that go unseen.
//!
//! Launches are counted exactly while they are few. Once they are many, they are counted in a short
//! window every few seconds, whose rate stands for the gap before it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// Launches a second, on the whole machine. At a microsecond each, the higher costs 0.3% of a core.
const HOT: f64 = 3000.0;
const COOL: f64 = 1000.0;

const CHECK: Duration = Duration::from_millis(240);
const WINDOW: Duration = Duration::from_millis(40);
const GAP: Duration = Duration::from_secs(2);

/// Each process's launches so far, by pid.
pub type Launches = BTreeMap<u32, u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Counting,
    Resting,
    /// After a rest of this length.
    Window(Duration),
}

pub struct Sampler {
    phase: Phase,
    since: Instant,
    length: Duration,
    at_start: Launches,
    /// Each process's launches a second, in the last phase that had probes.
    rates: BTreeMap<u32, f64>,
    rests: u32,
}

impl Sampler {
    pub fn new(now: Instant) -> Self {
        Self {
            phase: Phase::Counting,
            since: now,
            length: CHECK,
            at_start: Launches::new(),
            rates: BTreeMap::new(),
            rests: 0,
        }
    }

    pub fn is_sampling(&self) -> bool {
        self.phase != Phase::Counting
    }

    pub fn is_resting(&self) -> bool {
        self.phase == Phase::Resting
    }

    /// Until the next step. A verdict that `is_awaited` ends a rest.
    pub fn time_left(&self, now: Instant, is_awaited: bool) -> Duration {
        let length = if is_awaited && self.is_resting() { Duration::ZERO } else { self.length };
        (self.since + length).saturating_duration_since(now)
    }

    /// The estimate for a process that ends in a rest, and so has no window after it.
    pub fn since_window(&self, pid: u32, now: Instant) -> u64 {
        let rate = self.rates.get(&pid).filter(|_| self.is_resting());
        rate.map_or(0, |rate| (rate * (now - self.since).as_secs_f64()) as u64)
    }

    /// Ends a phase; after a rest, the probes must be back in. Returns the estimate of what each
    /// process launched unseen.
    pub fn step(&mut self, now: Instant, launches: Launches, is_awaited: bool) -> Launches {
        let lasted = now - self.since;
        let made = |(pid, total): (&u32, &u64)| {
            (*pid, total.saturating_sub(self.at_start.get(pid).copied().unwrap_or(0)))
        };
        let made: Launches = launches.iter().map(made).collect();
        let seconds = lasted.as_secs_f64().max(1e-6);
        let rate = made.values().sum::<u64>() as f64 / seconds;
        let (limit, gap) = match self.phase {
            Phase::Window(gap) => (COOL, gap.as_secs_f64()),
            _ => (HOT, 0.0),
        };
        (self.phase, self.length) = match self.phase {
            Phase::Resting => (Phase::Window(lasted), WINDOW),
            _ if rate < limit || is_awaited => (Phase::Counting, CHECK),
            _ => {
                // Rests of one length could keep meeting the same part of a program's loop.
                self.rests += 1;
                (Phase::Resting, GAP + GAP / 64 * (self.rests * 7 % 16))
            }
        };
        (self.since, self.at_start) = (now, launches);
        self.rates = made.iter().map(|(pid, made)| (*pid, *made as f64 / seconds)).collect();
        made.into_iter().map(|(pid, made)| (pid, (made as f64 * gap / seconds) as u64)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays a minute of a process that launches `rate` times a second. Returns the launches that
    /// were seen, and those that were estimated.
    fn play(rate: u64, is_awaited: bool) -> (u64, u64) {
        let start = Instant::now();
        let (mut sampler, mut now, mut seen, mut estimated) = (Sampler::new(start), start, 0, 0);
        while now - start < Duration::from_secs(60) {
            let left = sampler.time_left(now, is_awaited);
            seen += if sampler.is_resting() { 0 } else { left.as_millis() as u64 * rate / 1000 };
            now += left;
            estimated += sampler.step(now, [(7, seen)].into(), is_awaited)[&7];
        }
        (seen, estimated)
    }

    #[test]
    fn few_launches_are_all_seen_and_so_are_those_that_a_verdict_waits_for() {
        assert_eq!(play(2000, false), (120_000, 0));
        assert_eq!(play(100_000, true), (6_000_000, 0));
    }

    #[test]
    fn of_many_launches_few_are_seen_and_the_rest_are_estimated() {
        let (seen, estimated) = play(100_000, false);
        assert!(
            seen < 150_000 && (5_750_000..6_050_000).contains(&(seen + estimated)),
            "{seen} {estimated}"
        );
    }
}
