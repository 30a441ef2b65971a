//! Has the calling thread run as soon as it is woken, where that is allowed.

#![allow(unsafe_code)]

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::target;

/// In `/proc/PID/stat`.
const LAST_PROCESSOR: usize = 39;
const THIS_THREAD: Pid = Pid::from_raw(0);

/// Real-time priority, on the processor of the thread that will wake this one, until it is dropped.
pub struct RealTimePriority(Option<CpuSet>);

impl RealTimePriority {
    pub fn ahead_of(tid: u32) -> Self {
        let before = sched_getaffinity(THIS_THREAD).ok();
        let processor = target::stat(tid, LAST_PROCESSOR).and_then(|text| text.parse().ok());
        let mut only = CpuSet::new();
        if schedule(libc::SCHED_FIFO, 1) && processor.is_some_and(|it| only.set(it).is_ok()) {
            let _ = sched_setaffinity(THIS_THREAD, &only);
        }
        Self(before)
    }
}

impl Drop for RealTimePriority {
    fn drop(&mut self) {
        schedule(libc::SCHED_OTHER, 0);
        if let Some(before) = &self.0 {
            let _ = sched_setaffinity(THIS_THREAD, before);
        }
    }
}

fn schedule(policy: i32, sched_priority: i32) -> bool {
    // SAFETY: the kernel only reads the parameter.
    unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) == 0 }
}
