//! Cancellation, `pthread_exit`, `longjmp` and exceptions, in and around hooked calls.

use std::path::PathBuf;

use e2e::{Hip, Leg, Outcome, Program, Run};

fn program() -> PathBuf {
    let program = Program::on_shim("calls/leaving.cpp").source("cases/main.cpp");
    program.flag("-fnon-call-exceptions").build().unwrap()
}

fn run(case: &str, leg: Leg, settings: &[(&str, &str)]) -> Outcome {
    let run = Run::new(program()).arg(case).leg(leg);
    let outcome = run.with(|command| _ = command.envs(settings.iter().copied())).finish();
    outcome.assert_success();
    outcome
}

/// A leaked hold would demote its allocation.
fn assert_right_and_still_mirrored(case: &str) {
    run(case, Leg::NoAgent, &[]);
    for leg in [Leg::Same, Leg::Rewrite] {
        let outcome = run(case, leg, &[]);
        assert_ne!(outcome.agent.get("mirrored"), 0, "{outcome}");
        assert_eq!((&*outcome.stderr, outcome.agent.get("demoted")), ("", 0), "{outcome}");
    }
}

#[e2e::test]
fn a_launch_that_does_not_return_releases_the_submission_lock() {
    assert_right_and_still_mirrored("launch");
}

#[e2e::test]
fn a_thread_can_be_cancelled_in_the_library_s_wait() {
    assert_right_and_still_mirrored("wait_for_work");
}

#[e2e::test]
fn a_free_that_does_not_return_can_be_retried() {
    assert_right_and_still_mirrored("failed_free");
}

#[e2e::test]
fn a_guarded_call_that_does_not_return_drops_its_holds() {
    assert_right_and_still_mirrored("held_output");
}

#[e2e::test]
fn a_fault_waits_for_the_work_of_a_call_that_did_not_return() {
    assert_right_and_still_mirrored("work_already_queued");
}

#[e2e::test]
fn an_exception_from_a_call_of_the_agent_s_own_reaches_the_program() {
    let outcome = run("agent_s_own_call", Leg::Same, &[]);
    assert_eq!((&*outcome.stderr, outcome.agent.get("demoted")), ("", 0), "{outcome}");
}

#[e2e::test]
fn a_subscriber_need_not_return() {
    assert_eq!(run("subscriber", Leg::Same, &[]).stderr, "");
}

#[e2e::test]
fn the_program_s_fault_handler_need_not_return() {
    run("own_fault_handler", Leg::NoAgent, &[]);
    run("own_fault_handler", Leg::Same, &[("UTPX_FAULTS", "mprotect")]);
}

#[e2e::test]
fn a_receive_that_does_not_return_drops_its_holds() {
    let mpi = Program::new("calls/receive.c").library().build().unwrap();
    let outcome = run("mpi_receive", Leg::Same, &[("MPI_LIBRARY", mpi.to_str().unwrap())]);
    assert_eq!((&*outcome.stderr, outcome.agent.get("demoted")), ("", 0), "{outcome}");
}

/// Its later calls would otherwise bypass the hooks.
#[e2e::test]
fn a_jump_out_of_the_agent_s_own_code_stops_the_program() {
    let outcome = Run::new(program()).arg("jump_out_of_the_agent").leg(Leg::Same).finish();
    assert!(outcome.was_stopped() && outcome.stderr.contains("jumped out"), "{outcome}");
}

#[e2e::test(hip)]
fn an_exception_from_the_runtime_reaches_the_program(hip: &Hip) {
    let program = hip.compile("calls/throwing.hip");
    hip.run(&program).leg(Leg::NoAgent).finish().assert_success();
    let outcome = hip.run(&program).leg(hip.default_leg()).finish();
    assert_eq!(outcome.assert_success().agent.get("demoted"), 0, "{outcome}");
    assert_ne!(outcome.agent.get("mirrored"), 0, "{outcome}");
}

#[e2e::test]
fn the_agent_adds_no_cancellation_point() {
    for case in ["pending_cancellation", "cancellation_beside_faults"] {
        run(case, Leg::NoAgent, &[]);
        run(case, Leg::Same, &[]);
        run(case, Leg::Rewrite, &[("UTPX_FAULTS", "mprotect")]);
    }
    for leg in [Leg::Same, Leg::Host] {
        run("pending_cancellation", leg, &[("UTPX_LOG", "trace")]);
    }
}
