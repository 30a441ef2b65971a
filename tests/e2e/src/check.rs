//! Runs one leg of a case, and checks the outcome against its line in the list.

use std::os::unix::process::ExitStatusExt;

use anyhow::{Result, ensure};

use crate::{Case, Hip, HipProgram, Leg, Outcome, Program, Run, Runtime, Setup, cases_program};

/// What the simulator and AMD's own runtime print for a kernel that touches an unmapped address.
const FAULT_MESSAGES: [&str; 2] = ["has not mapped", "Memory access fault"];

/// What a case runs on.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// The simulator, through the driver API.
    Cuda,
    Hip(&'a Hip),
}

impl Target<'_> {
    pub fn check(self, case: &Case, leg: Leg) -> Result<()> {
        self.check_with(case, leg, Setup::default())
    }

    /// The error shows all that the program printed and counted.
    pub fn check_with(self, case: &Case, leg: Leg, setup: Setup) -> Result<()> {
        let outcome = self.run(case, leg, setup)?;
        if case.has("may_stop", leg) && outcome.was_stopped() {
            return Ok(());
        }
        if let Some(signal) = case.signal() {
            let died = outcome.status.signal() == Some(signal) && outcome.stdout == "dying\n";
            ensure!(died, "expected signal {signal}\n{outcome}");
            return Ok(());
        }
        if case.has("gpu_fault", leg) {
            let printed = FAULT_MESSAGES.iter().any(|message| outcome.stderr.contains(message));
            ensure!(printed && !outcome.status.success(), "expected a fault on the GPU\n{outcome}");
            return Ok(());
        }
        if case.has("warns", leg) {
            ensure!(!outcome.warnings().is_empty(), "expected a warning\n{outcome}");
            ensure!(matches!(outcome.status.code(), Some(0 | 1)), "{outcome}");
            return Ok(());
        }
        ensure!(outcome.status.success(), "{outcome}");
        if case.has("as_without_agent", leg) && leg != Leg::NoAgent {
            let native = self.run(case, Leg::NoAgent, setup)?.stdout;
            let differing = native.lines().zip(outcome.stdout.lines()).filter(|(a, b)| a != b);
            let differing: String = differing.map(|(a, b)| format!("- {a}\n+ {b}\n")).collect();
            ensure!(outcome.stdout == native, "the agent changes the output:\n{differing}");
        }
        if let Some(text) = case.warning().filter(|_| leg != Leg::NoAgent) {
            let printed = outcome.warnings().iter().any(|warning| warning.contains(text));
            ensure!(printed, "expected a warning with {text:?}\n{outcome}");
        }
        if let Some(wanted) = case.back_end().or(setup.mprotect.then_some("mprotect")) {
            // A process that mirrors nothing has none.
            let mut used = outcome.agent.lines.iter().filter_map(|line| line["back_end"].as_str());
            ensure!(used.all(|used| used == wanted), "expected {wanted}\n{outcome}");
        }
        self.check_bounds(case, leg, &outcome)
    }

    fn check_bounds(self, case: &Case, leg: Leg, outcome: &Outcome) -> Result<()> {
        let on_card = matches!(self, Self::Hip(hip) if !hip.is_simulated());
        for bound in case.bounds(leg).into_iter().filter(|b| !(on_card && b.needs_simulator())) {
            let value = outcome.simulator.find(bound.counter).or(outcome.agent.find(bound.counter));
            // ROCm 5.2 cannot unregister demoted memory, so freeing that is an eviction.
            let is_rocm_5 = matches!(self, Self::Hip(hip) if hip.runtime() == Runtime::Rocm5);
            let excused =
                outcome.agent.find("demoted").filter(|_| is_rocm_5 && bound.counter == "evictions");
            let holds = value.is_some_and(|value| bound.holds_for(value) || Some(value) <= excused);
            ensure!(holds, "expected {}\n{outcome}", bound.text);
        }
        Ok(())
    }

    fn run(self, case: &Case, leg: Leg, setup: Setup) -> Result<Outcome> {
        let run = match self {
            Self::Cuda => {
                let own = case.program().map(|file| Program::new(file).build()).transpose()?;
                let program = own.unwrap_or_else(cases_program);
                if setup.root { Run::new(program) } else { Run::unprivileged(&program) }
            }
            Self::Hip(hip) => {
                let own = case.program().map(|file| hip.program(file));
                let program = own.unwrap_or_else(|| hip.cases_program()).build()?;
                let mut run =
                    if setup.root { hip.run(program) } else { hip.run_unprivileged(&program) };
                for name in case.companions() {
                    run = run.beside(&HipProgram::companion(hip, name)?.build()?);
                }
                run
            }
        };
        let run = if setup.mprotect { run.env("UTPX_FAULTS", "mprotect") } else { run };
        let run = if setup.without_svm { run.env("GPU_SIM_SVM", "0") } else { run };
        let run = case.environment().fold(run, |run, (name, value)| run.env(name, value));
        Ok(run.arg(case.name).leg(leg).finish())
    }
}
