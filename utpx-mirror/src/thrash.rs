//! Noticing an allocation that one thread uses on the host while another keeps the GPU busy. Each
//! launch closes it and each access then waits for the GPU, so the two can be far slower than with
//! pinned host memory.
//!
//! A thread that waits for its own launches loses only their overlap, and is left alone.

use std::time::{Duration, Instant};

use super::state::State;
use super::{Device, HostPages};
use crate::addr::HostAddr;

/// How many stalls are weighed at a time.
const SAMPLE: u32 = 16;
/// A modest link's bytes per second, for what demotion could add to each kernel.
pub const LINK_SPEED: f64 = 25e9;

#[derive(Clone, Copy)]
pub struct Stalls {
    since: Instant,
    count: u32,
    lost: Duration,
}

impl<D: Device, P: HostPages> State<D, P> {
    /// A fault at `addr` has waited from `start` to `end` for another thread's GPU work. Returns
    /// whether its segment is better off demoted.
    pub fn thrashes(&mut self, addr: HostAddr, start: Instant, end: Instant) -> bool {
        let Some(segment) = self.segment_at(addr).filter(|segment| segment.is_watched()) else {
            return false;
        };
        let fresh = Stalls { since: start, count: 0, lost: Duration::ZERO };
        let stalls = self.stalls.entry(segment.span.start).or_insert(fresh);
        stalls.count += 1;
        stalls.lost += end - start;
        if stalls.count < SAMPLE {
            return false;
        }
        let Stalls { since, lost, .. } = *stalls;
        self.stalls.remove(&segment.span.start);
        let bytes: u64 = self.members(segment).map(|member| member.span.len()).sum();
        let mostly_waiting = lost > (end - since) / 2;
        let worth_it = (lost / SAMPLE).as_secs_f64() > bytes as f64 / LINK_SPEED;
        // A graph that holds the device's addresses would fault on them afterwards.
        mostly_waiting && worth_it && !self.device.may_keep_addresses()
    }
}
