//! For `rewrite`, the agent finds each kernel's layout, however the program was built and whenever
//! the agent is loaded.
//!
//! The program has two translation units, whose kernels differ in layout.

use std::path::PathBuf;

use e2e::{Hip, HipProgram, Outcome, Run, Runtime};

e2e::main!();

fn two_units_with_one_symbol(hip: &Hip) -> HipProgram<'_> {
    hip.program("hip/two_units.hip").include("hip/put_first.hip").unit("hip/put_last.hip")
}

fn two_units(hip: &Hip) -> HipProgram<'_> {
    two_units_with_one_symbol(hip).flags(["-DOWN_SYMBOL"])
}

fn built(program: HipProgram) -> PathBuf {
    e2e::or_fail(program.build())
}

fn rewriting(run: Run) -> Run {
    run.env("UTPX_ADDRESSING", "rewrite")
}

/// Both kernels ran on a mirror, and the agent printed nothing.
#[track_caller]
fn assert_mirrored(outcome: &Outcome) {
    let Outcome { agent, simulator, .. } = outcome.assert_success();
    assert_eq!(
        ["mirrored", "demoted", "rewritten"].map(|name| agent.get(name)),
        [1, 0, 2],
        "{outcome}"
    );
    assert_eq!((simulator.get("link_kernel"), outcome.stderr.as_str()), (0, ""), "{outcome}");
}

/// Runs a program on each of `machines`: alone, then under the agent.
fn check(hip: &Hip, program: HipProgram, machines: &[(&str, &str)]) {
    let program = built(program);
    let runs = || machines.iter().map(|(name, value)| hip.run(&program).env(name, value));
    for run in runs() {
        assert_eq!(run.finish().assert_success().simulator.get("kernels"), 2);
    }
    runs().for_each(|run| {
        assert_mirrored(&rewriting(run).preloaded().env("UTPX_MODE", "MIRROR").finish())
    });
}

const USUAL: (&str, &str) = ("GPU_SIM_CHIP", "gfx90a");

fn check_version(hip: &Hip, version: u32) {
    let flag = format!("-mcode-object-version={version}");
    check(hip, two_units(hip).flags([flag.as_str()]), &[USUAL]);
}

#[e2e::test(hip)]
fn code_object_version_4_is_read(hip: &Hip) {
    check_version(hip, 4);
}

// ROCm 5.2 loads nothing newer than version 4.
#[e2e::test]
fn code_object_version_5_is_read() {
    check_version(Hip::require(Runtime::Rocm6), 5);
}

#[e2e::test]
fn code_object_version_6_is_read() {
    check_version(Hip::require(Runtime::Rocm6), 6);
}

#[e2e::test]
fn compressed_bundles_are_read() {
    let hip = Hip::require(Runtime::Rocm6);
    check(hip, two_units(hip).flags(["--offload-compress"]), &[USUAL]);
}

#[e2e::test(hip)]
fn static_kernels_of_one_symbol_cost_speed_and_one_warning(hip: &Hip) {
    let outcome = rewriting(hip.run(built(two_units_with_one_symbol(hip)))).preloaded().finish();
    assert_eq!(outcome.assert_success().agent.get("demoted"), 1, "{outcome}");
    let warned =
        matches!(outcome.warnings()[..], [warning] if warning.contains("two different kernels"));
    assert!(warned, "{outcome}");
}

#[e2e::test]
fn unknown_layout_costs_nothing_under_same_even_with_arguments_in_a_mirror() {
    let hip = Hip::require(Runtime::Rocm6);
    let program = built(two_units_with_one_symbol(hip));
    for faults in ["userfaultfd", "mprotect"] {
        let run = hip.run(&program).preloaded().env("UTPX_FAULTS", faults);
        let outcome = run.env("ARGUMENTS_IN_ARRAY", "1").finish();
        let Outcome { agent, simulator, stderr, .. } = outcome.assert_success();
        let counts = [agent.get("mirrored"), agent.get("demoted"), simulator.get("link_kernel")];
        assert_eq!((counts, stderr.as_str()), ([1, 0, 0], ""), "{outcome}");
    }
}

#[e2e::test(hip)]
fn bundle_of_several_architectures_serves_each(hip: &Hip) {
    let program = two_units(hip).architectures(&["gfx1030", "gfx90a:xnack+", "gfx90a:xnack-"]);
    check(hip, program, &[USUAL, ("HSA_XNACK", "1"), ("GPU_SIM_CHIP", "gfx1030")]);
}

#[e2e::test(hip)]
fn agent_may_arrive_after_the_kernels_are_registered(hip: &Hip) {
    assert_mirrored(&rewriting(hip.run(built(two_units(hip)))).arg(e2e::agent()).finish());
}

#[e2e::test(hip)]
fn allocation_from_before_the_agent_stays_native_beside_a_mirror(hip: &Hip) {
    let outcome =
        rewriting(hip.run(built(two_units(hip)))).arg(e2e::agent()).arg("after-use").finish();
    let Outcome { agent, simulator, .. } = outcome.assert_success();
    assert_eq!([agent.get("mirrored"), simulator.get("managed_allocations")], [1, 1], "{outcome}");
    // Four kernels each store one int in the early array.
    assert_eq!(simulator.get("link_kernel"), 16, "{outcome}");
}
