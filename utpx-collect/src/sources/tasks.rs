//! Forks, execs, exits and mappings, from perf.

use std::os::fd::BorrowedFd;

use anyhow::{Result, anyhow};
use utpx_linux::lifecycle::{Lifecycle, TaskEvent};
use utpx_model::recorded::TraceMissed;

use super::{EventKind, EventSource, TimedEvent};

pub fn open(root: Option<u32>) -> Result<Lifecycle> {
    Lifecycle::follow(root).map_err(|error| {
        anyhow!("cannot follow processes with perf events: {error}; see `utpx-trace doctor`")
    })
}

impl EventSource for Lifecycle {
    fn drain(&mut self, until: u64, events: &mut Vec<TimedEvent>) -> u64 {
        let timed = |TaskEvent { pid, time, change }| TimedEvent {
            pid,
            time,
            kind: EventKind::Task(change),
        };
        events.extend(self.drain().into_iter().map(timed));
        until
    }

    fn count_losses(&self, missed: &mut TraceMissed) -> Result<()> {
        missed.dropped_notices = self.lost();
        Ok(())
    }

    fn wake_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.fds().collect()
    }
}
