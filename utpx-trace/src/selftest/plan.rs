//! Which workers run on one GPU, in which order, and what their events amount to.
//!
//! A worker runs several cases, since starting one takes up to seconds. After a failure, a new one
//! takes over the rest.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use utpx_common::settings::{Addressing, Choice, Faults};
use utpx_model::units;

use super::process::{self, End, Worker};
use super::protocol::{Counters, Event, Stats, Task};
use super::report::{Check, GpuReport, State};
use super::setup::{Setup, Vendor};
use super::worker::cases::{COHERENCE, Case, Placement, START_UP, TRIAD};

/// The first CUDA version that describes a kernel's parameters.
const CUDA_FOR_REWRITE: [u32; 2] = [12, 4];

#[derive(Clone, Copy)]
pub struct Limits {
    /// For one case, or for a worker's start or exit.
    pub step: Duration,
    pub deadline: Instant,
}

pub struct Plan<'a> {
    agent: &'a Path,
    vendor: Vendor,
    limits: Limits,
    report: GpuReport,
    /// The compiled kernels, and the worker that keeps the GPU awake.
    ready: Option<(Vec<u8>, Worker)>,
}

impl<'a> Plan<'a> {
    /// Looks for the vendor's GPU, and compiles the kernels for it.
    pub fn probe(agent: &'a Path, vendor: Vendor, limits: Limits) -> Result<Self> {
        let mut plan = Self { agent, vendor, limits, report: GpuReport::new(vendor), ready: None };
        let setup = vendor.baseline();
        let mut worker = Worker::start(agent, vendor, setup, Task::Probe)?;
        // These two load hundreds of megabytes of libraries.
        let limit = 2 * limits.step;
        match plan.step(&mut worker, "device", setup, limit) {
            (Some(Event::NoDevice { why }), check) => {
                plan.report.set_absent(&[vec![why], check.messages].concat().join("; "));
            }
            (Some(Event::Device(device)), check) => {
                plan.report.set_device(device);
                let (event, compiled) = plan.step(&mut worker, "kernels", setup, limit);
                plan.report.checks.extend([check, compiled]);
                if let Some(Event::Compiled { image }) = event {
                    plan.ready = Some((image, worker));
                }
            }
            (_, check) => plan.report.checks.push(check),
        }
        Ok(plan)
    }

    pub fn is_ready(&self) -> bool {
        self.ready.is_some()
    }

    /// What tells most comes first, in case the time runs out.
    pub fn finish(mut self, deadline: Instant) -> Result<GpuReport> {
        self.limits.deadline = deadline;
        if !self.is_ready() {
            return Ok(self.report);
        }
        let (baseline, mut working) = (self.vendor.baseline(), Vec::new());
        for setup in Setup::MIRRORS {
            if self.start_up(setup)? {
                working.push(setup);
            }
        }
        if working.is_empty() && self.report.has_passed() {
            let check = Check::new(START_UP.name, baseline);
            self.report.checks.push(check.with(State::Failed, "no kind of mirror works here"));
        }
        for setup in [baseline].iter().chain(working.first()) {
            self.run(*setup, &[TRIAD])?;
        }
        self.report.compare_triads();
        for setup in working.into_iter().chain([baseline]) {
            self.run(setup, &COHERENCE)?;
        }
        Ok(self.report)
    }

    /// Whether the agent can mirror in this way.
    fn start_up(&mut self, setup: Setup) -> Result<bool> {
        let is_old =
            self.report.device.as_ref().is_some_and(|it| it.api_version < CUDA_FOR_REWRITE);
        if let (Vendor::Nvidia, Setup::Mirror(Addressing::Rewrite, _)) = (self.vendor, setup)
            && is_old
        {
            let why = "`rewrite` needs a driver for CUDA 12.4 or later";
            self.report.checks.push(Check::new(START_UP.name, setup).with(State::Limited, why));
            return Ok(false);
        }
        self.run(setup, &[START_UP])?;
        Ok(self.report.checks.last().is_some_and(|check| check.state == State::Ok))
    }

    fn run(&mut self, setup: Setup, mut cases: &[Case]) -> Result<()> {
        while !cases.is_empty() {
            let checks = self.run_worker(setup, cases)?;
            cases = &cases[checks.len()..];
            self.report.checks.extend(checks);
        }
        Ok(())
    }

    /// The results of the first few cases, and of one at least.
    fn run_worker(&self, setup: Setup, cases: &[Case]) -> Result<Vec<Check>> {
        let not_run = |cases: &[Case], why: &str| -> Vec<Check> {
            cases.iter().map(|case| Check::new(case.name, setup).with(State::NotRun, why)).collect()
        };
        if Instant::now() >= self.limits.deadline {
            return Ok(not_run(cases, "the time ran out; raise --time-limit"));
        }
        let image = self.ready.as_ref().map(|(image, _)| image.clone()).unwrap_or_default();
        let task = Task::Run { image, cases: cases.iter().map(|it| it.name.into()).collect() };
        let mut worker = Worker::start(self.agent, self.vendor, setup, task)?;
        let (event, mut start) = self.step(&mut worker, cases[0].name, setup, self.limits.step);
        if event.is_none() {
            let rest = not_run(&cases[1..], "the GPU could not be set up");
            return Ok([start].into_iter().chain(rest).collect());
        }

        let mut checks = Vec::new();
        for case in cases {
            let (event, mut check) = self.step(&mut worker, case.name, setup, self.limits.step);
            check.messages.splice(..0, start.messages.drain(..));
            checks.push(match event {
                Some(Event::Passed { counters, bandwidth }) => {
                    Check { counters, bandwidth, ..check }
                }
                Some(Event::Skipped { why }) => check.with(State::Skipped, &why),
                _ => {
                    checks.push(check);
                    return Ok(judge(checks, cases, None));
                }
            });
        }

        let (limit, last) = (self.limits.step, checks.last_mut().expect("there are cases"));
        let problem = match worker.next_event(self.deadline_in(limit)) {
            Err(End::Exited(status)) if !status.success() => Some(process::describe(status)),
            Err(End::Exited(_)) if worker.stats().is_some() || setup == Setup::NoAgent => None,
            Err(End::Exited(_)) => Some("the agent wrote no statistics".into()),
            _ => Some(self.describe_timeout(limit)),
        };
        last.add_messages(worker.take_messages());
        if let Some(problem) = problem {
            last.set(State::Failed, &format!("at exit, {problem}"));
        }
        Ok(judge(checks, cases, worker.stats()))
    }

    /// Waits for one event. There is none if the check has failed.
    fn step(
        &self,
        worker: &mut Worker,
        name: &'static str,
        setup: Setup,
        limit: Duration,
    ) -> (Option<Event>, Check) {
        let start = Instant::now();
        let event = match worker.next_event(self.deadline_in(limit)) {
            Ok(Event::Failed { why }) => Err(why),
            Ok(event) => Ok(event),
            Err(End::Exited(status)) => Err(process::describe(status)),
            Err(End::TimedOut) => Err(self.describe_timeout(limit)),
        };
        let mut check = Check::new(name, setup);
        check.seconds = Some(start.elapsed().as_secs_f64());
        check.add_messages(worker.take_messages());
        match event {
            Ok(event) => (Some(event), check),
            Err(why) => (None, check.with(State::Failed, &why)),
        }
    }

    fn deadline_in(&self, limit: Duration) -> Instant {
        self.limits.deadline.min(Instant::now() + limit)
    }

    fn describe_timeout(&self, limit: Duration) -> String {
        if Instant::now() >= self.limits.deadline {
            return "it was killed when the time ran out; raise --time-limit".into();
        }
        format!("it hung, and was killed after {}", units::seconds(limit.as_secs_f64()))
    }
}

/// Right values count only if the memory was where the setup says.
fn judge(mut checks: Vec<Check>, cases: &[Case], stats: Option<&Stats>) -> Vec<Check> {
    for (check, case) in checks.iter_mut().zip(cases).filter(|(it, _)| it.state == State::Ok) {
        let counters = check.counters.unwrap_or_default();
        if let Some((state, why)) = stats.and_then(|stats| deviation(check.setup, stats)) {
            check.set(state, &why);
        } else if let Some(why) = misplacement(check.setup, case.placement, counters) {
            check.set(State::Failed, &format!("the values are right, but {why}"));
        }
    }
    checks
}

/// How a worker's agent differed from what was asked of it.
fn deviation(setup: Setup, stats: &Stats) -> Option<(State, String)> {
    if stats.native > 0 {
        return Some((State::Failed, "the GPU library's own managed allocator was used".into()));
    }
    let Setup::Mirror(addressing, faults) = setup else { return None };
    if stats.mirrored == 0 {
        return Some((State::Failed, "the agent mirrored nothing".into()));
    }
    let back_end = stats.back_end.as_deref().unwrap_or(Faults::Auto.name());
    [(addressing.name(), stats.addressing.as_str()), (faults.name(), back_end)]
        .into_iter()
        .find(|(asked, used)| asked != used)
        .map(|(asked, used)| format!("`{asked}` is unavailable, so the agent used `{used}`"))
        .map(|why| (State::Limited, why))
}

fn misplacement(setup: Setup, placement: Placement, counters: Counters) -> Option<&'static str> {
    let Setup::Mirror(addressing, _) = setup else { return None };
    let stays = placement == Placement::OnDevice
        || placement == Placement::OnDeviceIfSame && addressing == Addressing::Same;
    match counters {
        Counters { mirrored: 0, .. } => Some("nothing was mirrored"),
        Counters { demoted: 0, .. } if placement == Placement::Demoted => {
            Some("nothing was demoted")
        }
        Counters { demoted: 1.., .. } if stays => Some("the memory was demoted"),
        Counters { bytes_up: 0, .. } | Counters { bytes_down: 0, .. } if stays => {
            Some("the memory did not go to the device and back")
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAME: Setup = Setup::MIRRORS[0];
    const REWRITE: Setup = Setup::MIRRORS[2];

    #[test]
    fn another_addressing_or_back_end_is_a_limitation_and_no_mirror_is_a_failure() {
        let state = |addressing: &str, back_end: &str, mirrored, native| {
            let (addressing, back_end) = (addressing.into(), Some(back_end.into()));
            deviation(SAME, &Stats { addressing, back_end, mirrored, native }).map(|it| it.0)
        };
        assert_eq!(state("same", "userfaultfd", 1, 0), None);
        assert_eq!(state("rewrite", "userfaultfd", 1, 0), Some(State::Limited));
        assert_eq!(state("same", "mprotect", 1, 0), Some(State::Limited));
        assert_eq!(state("rewrite", "userfaultfd", 0, 0), Some(State::Failed));
        assert_eq!(state("same", "userfaultfd", 1, 1), Some(State::Failed));
    }

    #[test]
    fn a_stored_pointer_may_demote_only_under_rewrite() {
        let demoted = Counters::from_fn(|_| 1);
        assert!(misplacement(REWRITE, Placement::OnDeviceIfSame, demoted).is_none());
        assert!(misplacement(SAME, Placement::OnDeviceIfSame, demoted).is_some());
        assert!(misplacement(REWRITE, Placement::OnDevice, demoted).is_some());
    }

    #[test]
    fn memory_that_never_reached_the_device_proves_nothing() {
        let idle = Counters { mirrored: 1, ..Counters::default() };
        assert!(misplacement(SAME, Placement::OnDevice, idle).is_some());
        assert!(misplacement(SAME, Placement::Demoted, idle).is_some());
        assert!(misplacement(Setup::Host, Placement::OnDevice, Counters::default()).is_none());
    }
}
