//! Noticing an allocation whose pages go round and round: one thread keeps fetching them, while
//! another's kernels keep closing them. Unlike in `thrash`, no single wait need be long.
//!
//! Demotion is permanent, so a thread that passes over an allocation just once never causes it.

use std::time::{Duration, Instant};

use super::state::State;
use super::thrash::LINK_SPEED;
use super::{Device, HostPages};
use crate::addr::{HostAddr, Span};

/// A verdict takes this many faults that found the GPU busy, and the segment fetched this often.
const MIN_STALLS: u32 = 8;
const MIN_PASSES: u64 = 4;
/// The share of the time that demotion must be expected to save.
const MIN_GAIN: f64 = 0.2;

/// One fault of a thread other than the one whose work closed the page.
#[derive(Clone, Copy)]
pub struct Delay {
    pub start: Instant,
    pub end: Instant,
    /// Whether the GPU was busy.
    pub stalled: bool,
    /// The kernels admitted so far.
    pub kernels: u64,
}

pub struct Churn {
    first: Delay,
    stalls: u32,
    lost: Duration,
    fetched: u64,
}

impl<D: Device, P: HostPages> State<D, P> {
    pub fn note_fetch(&mut self, span: Span) {
        if !self.churn.is_empty()
            && let Some(segment) = self.segment_at(span.start)
            && let Some(churn) = self.churn.get_mut(&segment.span.start)
        {
            churn.fetched += span.len();
        }
    }

    /// Returns whether the segment at `addr` is better off demoted.
    pub fn churns(&mut self, addr: HostAddr, delay: Delay) -> bool {
        let Some(segment) = self.segment_at(addr).filter(|segment| segment.is_watched()) else {
            return false;
        };
        let key = segment.span.start;
        if delay.stalled {
            let fresh = Churn { first: delay, stalls: 0, lost: Duration::ZERO, fetched: 0 };
            self.churn.entry(key).or_insert(fresh).stalls += 1;
        }
        let Some(churn) = self.churn.get_mut(&key) else { return false };
        churn.lost += delay.end - delay.start;
        let Churn { first, stalls, lost, fetched } = *churn;
        let bytes = || self.members(segment).map(|member| member.span.len()).sum::<u64>();
        if stalls < MIN_STALLS || fetched < MIN_PASSES * bytes() {
            return false;
        }
        // Demoted, the thread would lose nothing, and each kernel might read it all over the link.
        let elapsed = (delay.end - first.start).as_secs_f64();
        let kernels =
            (delay.kernels.saturating_sub(first.kernels)) as f64 * bytes() as f64 / LINK_SPEED;
        let demoted = kernels.max(elapsed - lost.as_secs_f64());
        self.churn.remove(&key);
        demoted < (1.0 - MIN_GAIN) * elapsed && !self.device.may_keep_addresses()
    }
}
