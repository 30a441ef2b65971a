//! The self-test's results, which are its JSON output. Text from a worker is made publishable as
//! it enters.

use serde::Serialize;

use super::machine::{KernelDriver, Machine, publishable};
use super::protocol::{Bandwidth, Counters, Device};
use super::setup::{Setup, Vendor};

#[derive(Serialize)]
pub struct Report {
    schema: u32,
    pub passed: bool,
    pub seconds: f64,
    pub machine: Machine,
    pub gpus: Vec<GpuReport>,
}

impl Report {
    pub fn new(machine: Machine, gpus: Vec<GpuReport>, seconds: f64) -> Self {
        let passed =
            gpus.iter().any(|gpu| gpu.absent.is_none()) && gpus.iter().all(GpuReport::has_passed);
        Self { schema: 1, passed, seconds, machine, gpus }
    }
}

#[derive(Serialize)]
pub struct GpuReport {
    pub vendor: Vendor,
    /// Why the vendor has no GPU to test.
    pub absent: Option<String>,
    pub device: Option<Device>,
    pub driver: KernelDriver,
    pub checks: Vec<Check>,
    /// The triad's bandwidth with the mirror, over that without.
    pub speedup: Option<f64>,
}

impl GpuReport {
    pub fn new(vendor: Vendor) -> Self {
        let driver = KernelDriver::describe(vendor);
        Self { vendor, absent: None, device: None, driver, checks: Vec::new(), speedup: None }
    }

    pub fn set_absent(&mut self, why: &str) {
        self.absent = Some(publishable(why.as_bytes()));
    }

    pub fn set_device(&mut self, device: Device) {
        let clean = |text: &str| publishable(text.as_bytes());
        let (name, architecture) = (clean(&device.name), device.architecture.as_deref().map(clean));
        self.device = Some(Device { name, architecture, ..device });
    }

    pub fn has_passed(&self) -> bool {
        !self.checks.iter().any(|check| matches!(check.state, State::Failed | State::NotRun))
    }

    /// The triads that passed, the one without a mirror first.
    pub fn triads(&self) -> impl Iterator<Item = (Setup, Bandwidth)> {
        let passed = self.checks.iter().filter(|check| check.state == State::Ok);
        passed.filter_map(|check| Some((check.setup, check.bandwidth?)))
    }

    pub fn compare_triads(&mut self) {
        if let [(_, before), (_, after)] = self.triads().collect::<Vec<_>>()[..] {
            self.speedup = Some(after.gb_per_second / before.gb_per_second);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Ok,
    /// The setup is unavailable here, and the agent would use another.
    Limited,
    /// The case does not apply to the setup.
    Skipped,
    Failed,
    NotRun,
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub setup: Setup,
    pub state: State,
    pub why: Option<String>,
    pub seconds: Option<f64>,
    /// What the agent and the GPU library printed meanwhile.
    pub messages: Vec<String>,
    pub counters: Option<Counters>,
    pub bandwidth: Option<Bandwidth>,
}

impl Check {
    pub fn new(name: &'static str, setup: Setup) -> Self {
        let (state, messages) = (State::Ok, Vec::new());
        let (why, seconds, counters, bandwidth) = (None, None, None, None);
        Self { name, setup, state, why, seconds, messages, counters, bandwidth }
    }

    pub fn set(&mut self, state: State, why: &str) {
        (self.state, self.why) = (state, Some(publishable(why.as_bytes())));
    }

    pub fn with(mut self, state: State, why: &str) -> Self {
        self.set(state, why);
        self
    }

    pub fn add_messages(&mut self, lines: Vec<Vec<u8>>) {
        self.messages.extend(lines.iter().map(|line| publishable(line)));
    }
}
