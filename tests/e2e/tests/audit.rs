//! A function of each class of `docs/coverage.md`, given mirrored memory by an ordinary user.

use e2e::{Hip, Leg, Outcome, Program, Run, Runtime};

e2e::main!();

fn on_cuda(case: &str) -> [Outcome; 2] {
    let program = Program::on_shim("audit/cuda.cpp").source("cases/main.cpp").build().unwrap();
    [Leg::Same, Leg::Rewrite].map(|leg| Run::unprivileged(&program).arg(case).leg(leg).finish())
}

fn on_hip(hip: &Hip, case: &str) -> Outcome {
    let program =
        hip.program("audit/hip.cpp").include("cases/main.cpp").include("shim/runtime.hip");
    hip.run_unprivileged(&program.build().unwrap()).arg(case).leg(hip.default_leg()).finish()
}

/// Checks that the run succeeded with its memory mirrored throughout, and with one warning for each
/// of `named`.
#[track_caller]
fn assert_mirrored(outcome: &Outcome, named: &[&str]) {
    assert_warns_of(outcome, named);
    assert_ne!(outcome.agent.get("mirrored"), 0, "{outcome}");
    assert_eq!(outcome.agent.get("demoted"), 0, "{outcome}");
}

#[track_caller]
fn assert_warns_of(outcome: &Outcome, named: &[&str]) {
    let warnings = outcome.assert_success().warnings();
    assert_eq!(warnings.len(), named.len(), "{outcome}");
    assert!(warnings.iter().zip(named).all(|(line, name)| line.contains(name)), "{outcome}");
}

#[e2e::test]
fn the_driver_s_outputs_can_lie_in_an_inaccessible_block() {
    for outcome in on_cuda("host_pointers") {
        assert_mirrored(&outcome, &[]);
    }
}

#[e2e::test]
fn a_mirror_s_device_pages_cannot_be_unmapped() {
    for outcome in on_cuda("refused") {
        assert_mirrored(&outcome, &["cuMemUnmap"]);
    }
}

#[e2e::test]
fn a_call_that_may_destroy_a_context_implicitly_demotes() {
    for outcome in on_cuda("demoting") {
        assert_warns_of(&outcome, &["cuCtxDetach"]);
        assert_eq!(outcome.agent.get("demoted"), 1, "{outcome}");
    }
}

#[e2e::test]
fn a_path_in_an_inaccessible_block_reaches_the_runtime_s_system_call() {
    // ROCm 5 lacks the function.
    let hip = Hip::require(Runtime::Rocm6);
    assert_mirrored(&on_hip(hip, "host_pointer_in_a_system_call"), &[]);
}

#[e2e::test(hip)]
fn a_handled_call_s_output_can_lie_in_an_inaccessible_block(hip: &Hip) {
    assert_mirrored(&on_hip(hip, "handled"), &[]);
}

#[e2e::test(hip)]
fn the_runtime_s_outputs_can_lie_in_an_inaccessible_block(hip: &Hip) {
    assert_mirrored(&on_hip(hip, "host_pointers"), &[]);
}

#[e2e::test(hip)]
fn a_mirror_cannot_be_shared_with_another_process(hip: &Hip) {
    assert_mirrored(&on_hip(hip, "refused"), &["hipIpcGetMemHandle"]);
}

#[e2e::test(hip)]
fn destroying_a_hip_context_leaves_mirrors_alone(hip: &Hip) {
    assert_mirrored(&on_hip(hip, "harmless"), &[]);
}
