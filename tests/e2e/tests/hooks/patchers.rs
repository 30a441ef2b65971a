//! Another tool changes the library's code too, before utpx does or after.

use std::path::PathBuf;

use e2e::{Leg, Program, tracer};
use nix::sys::signal::Signal;

use crate::{Driver, Stepper, assert_counted, detach, process};

const JUMPS: [&str; 2] = ["near", "far"];

fn patcher() -> PathBuf {
    // Unwinding then depends on the frame pointer that the probes report.
    e2e::or_fail(Program::new("hooks/patcher.c").flag("-O0").build())
}

#[e2e::test]
fn ucx_can_hook_after_the_agent() {
    let driver = Driver::new();
    for (steps, leg) in [(&["near"][..], Leg::Rewrite), (&["far", "pinned"], Leg::Same)] {
        let mut program = Stepper::start(driver.run(patcher()).leg(leg));
        program.step(&["work"]);
        program.step(steps);
        program.step(&["work", "work"]);
        program.assert_mirrored(3);
    }
}

#[e2e::test(root)]
fn the_agent_is_injected_after_ucx_hooks() {
    let driver = Driver::new();
    for steps in [&["near"][..], &["far", "pinned"]] {
        let mut program = Stepper::start(driver.run(patcher()));
        program.step(steps);
        program.inject();
        program.step(&["work", "work"]);
        program.assert_mirrored(2);
    }
}

#[e2e::test(root)]
fn ucx_can_hook_after_the_probes_and_the_agent() {
    let driver = Driver::new();
    let alone = || driver.trace(patcher());
    let with_agent = || driver.trace(tracer()).args(["run", "--"]).arg(patcher());
    for (jump, run) in JUMPS.into_iter().flat_map(|it| [(it, alone()), (it, with_agent())]) {
        let mut program = Stepper::start(run);
        program.step(&["work", jump, "work", "work"]);
        let process = process(&program.finish().stderr);
        assert_counted(&process, 3);
        assert_eq!(process["missed"]["unprobed_library"], false, "{process}");
    }
}

#[e2e::test(root)]
fn probes_attach_and_detach_after_ucx_hooks() {
    let driver = Driver::new();
    for steps in [&["near"][..], &["far", "pinned"]] {
        let mut program = Stepper::start(driver.run(patcher()));
        program.step(steps);
        for _ in 0..2 {
            let tracing = program.attach(&[]);
            program.step(&["work", "work"]);
            let process = detach(tracing);
            assert_counted(&process, 2);
            assert_eq!(process["missed"]["unprobed_library"], false, "{process}");
            program.step(&["work"]);
        }
        program.finish();
    }
}

#[e2e::test(root)]
fn probes_requested_while_ucx_is_patching_attach_afterwards() {
    let driver = Driver::new();
    let mut program = Stepper::start(driver.run(patcher()));
    program.step(&["unprotect"]);
    let mut tracing = program.attach(&[]);
    tracing.wait_for("keeps that code writable");
    program.step(&["far", "protect", "await", "work", "work"]);
    assert_counted(&detach(tracing), 2);
    program.finish();
}

#[e2e::test(root)]
fn a_warning_is_printed_when_probes_on_an_old_driver_block_ucx() {
    let driver = Driver::new();
    for (before, is_warned) in [(&[][..], true), (&["pinned"], false)] {
        let mut program = Stepper::start(driver.run(patcher()));
        program.step(before);
        let mut tracing = program.attach(&[]);
        program.step(&["distant"]);
        if is_warned {
            tracing.wait_for("UCX cannot hook this driver");
        }
        tracing.signal(Signal::SIGINT);
        let outcome = tracing.finish();
        assert_eq!(outcome.stderr.contains("UCX_MEM_CUDA_HOOK_MODE"), is_warned, "{outcome}");
    }
}

#[e2e::test(root)]
fn a_probe_inside_a_frame_finds_the_callers_stack() {
    let driver = Driver::new();
    let mut program = Stepper::start(driver.run(patcher()));
    let tracing = program.attach(&["--stacks", "alloc"]);
    program.step(&["work"]);
    let process = detach(tracing);
    let stacks = process["stacks"].as_array().expect("the report has stacks");
    let managed = stacks.iter().find(|it| it["function"] == "cuMemAllocManaged");
    let frames = managed.and_then(|it| it["stack"].as_array()).into_iter().flatten();
    let functions: Vec<_> = frames.filter_map(|frame| frame["function"].as_str()).collect();
    assert!(functions.starts_with(&["work", "work_and_check", "main"]), "{process}");
}

#[e2e::test(root)]
fn the_agent_is_injected_under_another_tracers_probes() {
    let driver = Driver::new();
    let mut program = Stepper::start(driver.run(patcher()));
    program.step(&["probe"]);
    program.inject();
    program.step(&["work"]);
    program.assert_mirrored(1);
}

#[e2e::test(root)]
fn an_injection_is_refused_where_another_tool_has_patched_the_hook_site() {
    let driver = Driver::new();
    let mut program = Stepper::start(driver.run(patcher()));
    program.step(&["replace"]);
    let refusal = program.try_inject();
    assert!(refusal.stderr.contains("cuLaunchKernel differs from the file's"), "{refusal}");
    program.step(&["work"]);
    program.finish();
}

#[e2e::test(root)]
fn a_probe_that_another_tools_jump_rules_out_is_reported() {
    let driver = Driver::new();
    for is_patched_first in [true, false] {
        let mut program = Stepper::start(driver.run(patcher()));
        program.step(if is_patched_first { &["replace"] } else { &[] });
        let mut tracing = program.attach(&[]);
        program.step(if is_patched_first { &[] } else { &["replace"] });
        program.step(&["work"]);
        tracing.wait_for("cannot probe cuLaunchKernel in");
        let process = detach(tracing);
        assert_counted(&process, 1);
        assert_eq!(process["missed"]["unprobed_library"], true, "{process}");
        program.step(&["work"]);
        program.finish();
    }
}

#[e2e::test(root)]
fn a_trace_sets_no_probe_in_the_jump_of_a_process_outside_it() {
    let driver = Driver::new();
    let mut stranger = Stepper::start(driver.run(patcher()));
    stranger.step(&["replace"]);
    let mut traced = Stepper::start(driver.trace(patcher()));
    traced.step(&["work"]);
    stranger.step(&["work"]);
    let outcome = traced.finish();
    let cause = format!("changed that code in pid {}", stranger.running.pid());
    assert!(outcome.stderr.contains(&cause), "{outcome}");
    assert_counted(&process(&outcome.stderr), 1);
    stranger.finish();
}
