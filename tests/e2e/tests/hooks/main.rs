//! Hooks and probes that conflict with other mappings, or with another tool's patches.

mod crowded;
mod patchers;

use std::ffi::OsStr;

use e2e::{Outcome, Run, Running, tracer};
use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

e2e::main!();

/// A copy of the simulator, so that a test's patches do not affect another test's probes.
struct Driver(TempDir);

impl Driver {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        e2e::install(&e2e::simulator(), &directory.path().join("libcuda.so.1"), "755");
        Self(directory)
    }

    fn run(&self, program: impl AsRef<OsStr>) -> Run {
        Run::new(program).env("LD_LIBRARY_PATH", self.0.path())
    }

    fn trace(&self, program: impl AsRef<OsStr>) -> Run {
        self.run(tracer()).args(["--format", "json", "--"]).arg(program)
    }
}

/// A program that takes a step for each line of input, and then prints the step's number.
struct Stepper {
    running: Running,
    steps: u32,
}

impl Stepper {
    fn start(run: Run) -> Self {
        let mut running = run.spawn();
        running.wait_for("step 0\n");
        Self { running, steps: 0 }
    }

    fn step(&mut self, lines: &[&str]) {
        for line in lines {
            self.running.send_line(line);
            self.steps += 1;
            self.running.wait_for(&format!("step {}\n", self.steps));
        }
    }

    fn try_inject(&self) -> Outcome {
        let injector = Run::new(tracer()).env("UTPX_STATS_FILE", "/proc/self/cwd/agent.jsonl");
        injector.args(["inject", "--pid", &self.running.pid().to_string()]).finish()
    }

    fn inject(&self) {
        self.try_inject().assert_success();
    }

    fn attach(&self, options: &[&str]) -> Running {
        let pid = self.running.pid().to_string();
        let run = Run::new(tracer()).args(["--format", "json", "--pid", &pid]).args(options);
        let mut tracing = run.on_terminal().spawn();
        tracing.wait_for("tracing pid");
        tracing
    }

    #[track_caller]
    fn finish(self) -> Outcome {
        let outcome = self.running.finish();
        outcome.assert_success();
        outcome
    }

    /// Ends it, and checks that the agent served the managed allocations of so many `work`s.
    #[track_caller]
    fn assert_mirrored(self, rounds: u64) -> Outcome {
        let outcome = self.finish();
        assert_eq!(outcome.agent.get("mirrored"), rounds, "{outcome}");
        outcome
    }
}

/// The report of the one process.
#[track_caller]
fn detach(tracing: Running) -> Value {
    tracing.signal(Signal::SIGINT);
    process(&tracing.finish().assert_success().stdout)
}

/// Warnings may come before the report.
#[track_caller]
fn process(output: &str) -> Value {
    let json = output.find('{').map_or("", |start| &output[start..]);
    let report: Value = serde_json::from_str(json).unwrap_or_else(|e| panic!("{e}: {output}"));
    report["processes"][0].clone()
}

/// The report must have the calls, failures and bytes of so many rounds of `work`.
#[track_caller]
fn assert_counted(process: &Value, rounds: u64) {
    const BYTES: u64 = 400_012;
    let rows = [
        ("cuMemAllocManaged", [2, 1, BYTES]),
        ("cuMemAlloc_v2", [1, 0, BYTES]),
        ("cuMemAllocHost_v2", [1, 0, BYTES]),
        ("cuMemFree_v2", [2, 0, 0]),
    ];
    for (name, expected) in rows {
        let row = &process["calls"][name];
        let number = |field: &str| row[field].as_u64().unwrap_or(0);
        let counted = [number("count"), number("errors"), number("bytes")];
        assert_eq!(counted, expected.map(|it| it * rounds), "{name}: {process}");
    }
}
