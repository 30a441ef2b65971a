//! Decides when the launch probes are detached to save their overhead, and estimates the launches
//! that are missed meanwhile.
//!
//! At a low rate every launch is counted. At a high rate launches are counted in a short window every
//! few seconds, and the window's rate is applied to the gap before it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// The launches a second, on the whole machine, at which sampling starts and stops. At a microsecond
/// for each probe, the higher rate costs 0.3% of a core.
const START_RATE: f64 = 3000.0;
const STOP_RATE: f64 = 1000.0;

/// How often the rate is checked while every launch is counted.
const CHECK_INTERVAL: Duration = Duration::from_millis(240);
const WINDOW: Duration = Duration::from_millis(40);
const GAP: Duration = Duration::from_secs(2);

/// Each process's launches so far, by pid.
pub type Launches = BTreeMap<u32, u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Counting,
    /// The probes are detached.
    Gap,
    /// After a gap of this length.
    Window(Duration),
}

pub struct Sampler {
    phase: Phase,
    since: Instant,
    length: Duration,
    at_start: Launches,
    /// Each process's launches a second, in the last phase that had probes.
    rates: BTreeMap<u32, f64>,
    gaps: u32,
}

impl Sampler {
    pub fn new(now: Instant) -> Self {
        Self {
            phase: Phase::Counting,
            since: now,
            length: CHECK_INTERVAL,
            at_start: Launches::new(),
            rates: BTreeMap::new(),
            gaps: 0,
        }
    }

    pub fn is_sampling(&self) -> bool {
        self.phase != Phase::Counting
    }

    pub fn is_in_gap(&self) -> bool {
        self.phase == Phase::Gap
    }

    /// The time until the next step. A gap ends early if a verdict `awaits_launch`.
    pub fn time_left(&self, now: Instant, awaits_launch: bool) -> Duration {
        let length = if awaits_launch && self.is_in_gap() { Duration::ZERO } else { self.length };
        (self.since + length).saturating_duration_since(now)
    }

    /// The estimate for a process that exits during a gap, and so has no window after it.
    pub fn estimate_since_window(&self, pid: u32, now: Instant) -> u64 {
        let rate = self.rates.get(&pid).filter(|_| self.is_in_gap());
        rate.map_or(0, |rate| (rate * (now - self.since).as_secs_f64()) as u64)
    }

    /// Ends a phase. After a gap, the caller must have attached the probes again. Returns an
    /// estimate of each process's missed launches.
    pub fn step(&mut self, now: Instant, launches: Launches, awaits_launch: bool) -> Launches {
        let lasted = now - self.since;
        let made = |(pid, total): (&u32, &u64)| {
            (*pid, total.saturating_sub(self.at_start.get(pid).copied().unwrap_or(0)))
        };
        let made: Launches = launches.iter().map(made).collect();
        let seconds = lasted.as_secs_f64().max(1e-6);
        let rate = made.values().sum::<u64>() as f64 / seconds;
        let (limit, gap) = match self.phase {
            Phase::Window(gap) => (STOP_RATE, gap.as_secs_f64()),
            _ => (START_RATE, 0.0),
        };
        (self.phase, self.length) = match self.phase {
            Phase::Gap => (Phase::Window(lasted), WINDOW),
            _ if rate < limit || awaits_launch => (Phase::Counting, CHECK_INTERVAL),
            _ => {
                // With gaps of one length, each window could hit the same part of a program's loop.
                self.gaps += 1;
                (Phase::Gap, GAP + GAP / 64 * (self.gaps * 7 % 16))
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

    /// Simulates a minute of a process that launches `rate` times a second. Returns the launches that
    /// were seen, and those that were estimated.
    fn simulate(rate: u64, awaits_launch: bool) -> (u64, u64) {
        let start = Instant::now();
        let (mut sampler, mut now, mut seen, mut estimated) = (Sampler::new(start), start, 0, 0);
        while now - start < Duration::from_secs(60) {
            let left = sampler.time_left(now, awaits_launch);
            seen += if sampler.is_in_gap() { 0 } else { left.as_millis() as u64 * rate / 1000 };
            now += left;
            estimated += sampler.step(now, [(7, seen)].into(), awaits_launch)[&7];
        }
        (seen, estimated)
    }

    #[test]
    fn every_launch_is_counted_at_a_low_rate_or_while_a_verdict_awaits_one() {
        assert_eq!(simulate(2000, false), (120_000, 0));
        assert_eq!(simulate(100_000, true), (6_000_000, 0));
    }

    #[test]
    fn at_a_high_rate_few_launches_are_counted_and_the_rest_are_estimated() {
        let (seen, estimated) = simulate(100_000, false);
        assert!(
            seen < 150_000 && (5_750_000..6_050_000).contains(&(seen + estimated)),
            "{seen} {estimated}"
        );
    }
}
