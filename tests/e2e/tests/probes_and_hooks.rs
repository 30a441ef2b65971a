//! Uprobes and the agent's patches share the same functions, in any order of attaching and detaching.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use e2e::{Cgroup, Leg, Program, Run, Running, tracer};
use nix::sys::signal::Signal;
use serde_json::Value;

e2e::main!();

/// All that one phase of `phases.cpp` calls, of the functions that the tracer counts.
const PHASE: [(&str, u64); 5] = [
    ("cuCtxSynchronize", 1),
    ("cuLaunchKernel", 10),
    ("cuLibraryGetKernel", 10),
    ("cuMemAllocManaged", 1),
    ("cuMemFree_v2", 1),
];

/// It calls each of these once, as it starts.
const START: [&str; 2] = ["cuCtxSetCurrent", "cuDevicePrimaryCtxRetain"];

fn phases_program() -> PathBuf {
    e2e::or_fail(Program::on_shim("phases.cpp").build())
}

/// `utpx-trace -- utpx-trace run -- phases`, with the report as JSON on stderr.
fn traced_from_the_start(leg: Leg) -> Running {
    let run = Run::new(tracer()).args(["--format", "json", "--"]).arg(tracer());
    run.args(["run", "--addressing", leg.name(), "--"]).arg(phases_program()).spawn()
}

fn run_phases(program: &mut Running, phases: RangeInclusive<u32>) {
    phases.clone().for_each(|_| program.send_line(""));
    program.wait_for(&format!("phase {} is right", phases.end()));
}

/// The report must have the calls of this many phases, and none of the agent's own.
#[track_caller]
fn assert_exact(report: &str, phases: u64) {
    let parsed: Value = serde_json::from_str(report).unwrap_or_else(|e| panic!("{e}: {report}"));
    let processes = parsed["processes"].as_array().expect("the report has processes");
    let calls = processes.iter().filter_map(|process| process["calls"].as_object()).flatten();
    let mut counted: Vec<_> = calls.map(|(name, n)| (name.as_str(), n["count"].as_u64())).collect();
    counted.retain(|(name, count)| !(START.contains(name) && *count == Some(1)));
    assert_eq!(counted, PHASE.map(|(name, count)| (name, Some(count * phases))));
}

#[e2e::test(root)]
fn probes_attached_before_the_agent_count_only_the_program_s_calls() {
    for leg in [Leg::Same, Leg::Rewrite] {
        let mut both = traced_from_the_start(leg);
        run_phases(&mut both, 1..=3);
        let outcome = both.finish();
        assert_exact(&outcome.assert_success().stderr, 3);
        assert_eq!(outcome.agent.get("mirrored"), 3);
    }
}

#[e2e::test(root)]
fn hooks_outlast_probes_that_were_there_first() {
    let cgroup = Cgroup::new();
    let tracing = Run::new(tracer()).args(["--format", "json", "--cgroup"]).arg(cgroup.path());
    let mut tracing = tracing.on_terminal().spawn();
    tracing.wait_for("tracing");
    let program = Run::new("sh").args(cgroup.entering("", phases_program()));
    let mut program = program.leg(Leg::Rewrite).spawn();
    run_phases(&mut program, 1..=2);
    tracing.signal(Signal::SIGINT);
    assert_exact(&tracing.finish().assert_success().stdout, 2);
    // The probes detach in the background, while these phases run.
    run_phases(&mut program, 3..=50);
    assert_eq!(program.finish().assert_success().agent.get("mirrored"), 50);
}

#[e2e::test(root)]
fn probes_attach_and_detach_while_the_agent_runs() {
    for leg in [Leg::Same, Leg::Rewrite] {
        let mut program = Run::new(phases_program()).leg(leg).spawn();
        run_phases(&mut program, 1..=1);
        for first in [2, 5] {
            let options = ["--format", "json", "--pid", &program.pid().to_string()];
            let mut tracing = Run::new(tracer()).args(options).on_terminal().spawn();
            tracing.wait_for("tracing pid");
            run_phases(&mut program, first..=first + 1);
            tracing.signal(Signal::SIGINT);
            assert_exact(&tracing.finish().assert_success().stdout, 2);
            run_phases(&mut program, first + 2..=first + 2);
        }
        let outcome = program.finish();
        assert_eq!(outcome.assert_success().agent.get("mirrored"), 7);
        assert_eq!(outcome.simulator.get("managed_allocations"), 0);
    }
}
