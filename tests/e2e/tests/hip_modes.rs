//! What the agent does for a whole HIP program, in each mode and on each kind of machine.

use e2e::{Hip, Leg, Outcome, Run};

e2e::main!();

/// The three arrays of both STREAM programs.
const STREAM_BYTES: u64 = 3 << 20;

/// What their kernels touch: ten arrays' worth of elements in each of 100 rounds.
const EVERY_ACCESS: u64 = 100 * 10 * STREAM_BYTES / 3;

/// A block of the mirror. In stdpar's style, a header adds part of one to each array.
const BLOCK: u64 = 64 << 10;

fn stream(hip: &Hip) -> Run {
    hip.run_unprivileged(&hip.compile("hip/stream.hip"))
}

fn stdpar_stream(hip: &Hip) -> Run {
    hip.run_unprivileged(&hip.compile("hip/stdpar_stream.hip"))
}

/// A short program with one managed array, which the host and kernels use in turn.
fn one_array(hip: &Hip) -> Run {
    let program = hip.cases_program().build().unwrap();
    mirrored(hip, hip.run_unprivileged(&program).arg("host_reads_each_launch_s_result"))
}

/// Names the addressing, so that ROCm 5 gives no warning about it.
fn mirrored(hip: &Hip, run: Run) -> Run {
    run.preloaded().env("UTPX_ADDRESSING", hip.addressings()[0])
}

/// Checks that the run succeeded, and that the agent counted `count` allocations as `counter`.
#[track_caller]
fn assert_placed(outcome: &Outcome, counter: &str, count: u64) {
    outcome.assert_success();
    for other in ["mirrored", "device", "advised", "host", "native", "refused"] {
        let expected = if other == counter { count } else { 0 };
        assert_eq!(outcome.agent.get(other), expected, "{other}: {outcome}");
    }
}

#[track_caller]
fn assert_one_warning(outcome: &Outcome, word: &str) {
    let warned = matches!(outcome.warnings()[..], [warning] if warning.contains(word));
    assert!(warned, "expected one warning with {word:?}: {outcome}");
}

#[track_caller]
fn assert_moved_once(outcome: &Outcome, slack: u64) {
    let Outcome { agent, simulator, .. } = outcome.assert_success();
    assert!((STREAM_BYTES..=STREAM_BYTES + slack).contains(&simulator.get("link_up")), "{outcome}");
    assert!(simulator.get("link_down") <= STREAM_BYTES + slack, "{outcome}");
    assert_eq!([simulator.get("link_kernel"), agent.get("demoted")], [0, 0], "{outcome}");
    assert_eq!(outcome.stderr, "");
}

#[e2e::test(hip)]
fn stream_crosses_pcie_in_every_kernel_without_a_mirror(hip: &Hip) {
    for run in [stream(hip), stdpar_stream(hip), stream(hip).leg(Leg::Host)] {
        let outcome = run.finish();
        assert_eq!(outcome.assert_success().simulator.get("link_kernel"), EVERY_ACCESS);
    }
}

#[e2e::test(hip)]
fn stream_moves_each_array_once_up_and_at_most_once_down(hip: &Hip) {
    let outcome = mirrored(hip, stream(hip)).finish();
    // The agent's start-up check moves a few bytes.
    assert_moved_once(&outcome, 4096);
    assert_placed(&outcome, "mirrored", 3);
}

#[e2e::test(hip)]
fn stream_in_stdpar_s_style_moves_each_array_once_up_and_at_most_once_down(hip: &Hip) {
    assert_moved_once(&mirrored(hip, stdpar_stream(hip)).finish(), 4096 + 3 * BLOCK);
}

#[e2e::test(hip)]
fn mirror_mode_is_named_in_any_letter_case(hip: &Hip) {
    assert_placed(&one_array(hip).env("UTPX_MODE", "mirror").finish(), "mirrored", 1);
}

#[e2e::test(hip)]
fn host_mode_never_calls_the_runtime_s_allocator(hip: &Hip) {
    let outcome = one_array(hip).env("UTPX_MODE", "HOST").finish();
    assert_placed(&outcome, "host", 1);
    assert_eq!(outcome.simulator.get("managed_allocations"), 0, "{outcome}");
}

#[e2e::test(hip)]
fn advise_mode_advises_and_prefetches_the_runtime_s_own_managed_memory(hip: &Hip) {
    let outcome = one_array(hip).env("UTPX_MODE", "ADVISE").finish();
    assert_placed(&outcome, "advised", 1);
    let simulator = &outcome.simulator;
    assert_eq!(simulator.get("managed_allocations"), 1, "{outcome}");
    assert!(simulator.get("advice") >= 1 && simulator.get("prefetches") >= 1, "{outcome}");
}

#[e2e::test(hip)]
fn device_mode_uses_device_memory_that_the_host_can_see(hip: &Hip) {
    let outcome = one_array(hip).env("UTPX_MODE", "DEVICE").env("GPU_SIM_LARGE_BAR", "1").finish();
    assert_placed(&outcome, "device", 1);
    assert_eq!(outcome.simulator.get("link_kernel"), 0, "{outcome}");
    assert_eq!(outcome.stderr, "");
}

#[e2e::test(hip)]
fn device_mode_without_a_large_bar_warns_and_falls_back(hip: &Hip) {
    for fallback in ["native", "host"] {
        let run = one_array(hip).env("UTPX_MODE", "DEVICE").env("UTPX_FALLBACK", fallback);
        let outcome = run.finish();
        assert_placed(&outcome, fallback, 1);
        assert_one_warning(&outcome, "DEVICE");
    }
}

#[e2e::test(hip)]
fn agent_leaves_allocations_native_on_an_apu_and_warns(hip: &Hip) {
    let outcome = one_array(hip).env("GPU_SIM_APU", "1").finish();
    // ROCm 5.2 calls no GPU integrated.
    if hip.runtime() == e2e::Runtime::Rocm5 {
        return assert_placed(&outcome, "mirrored", 1);
    }
    assert_placed(&outcome, "native", 1);
    assert_eq!(outcome.simulator.get("managed_allocations"), 1, "{outcome}");
    assert_one_warning(&outcome, "UTPX_MODE");
}

#[e2e::test(hip)]
fn named_mode_is_obeyed_on_an_apu(hip: &Hip) {
    let outcome = one_array(hip).env("GPU_SIM_APU", "1").env("UTPX_MODE", "MIRROR").finish();
    assert_placed(&outcome, "mirrored", 1);
    assert_eq!(outcome.stderr, "");
}

#[e2e::test(hip)]
fn mirror_works_with_xnack_on(hip: &Hip) {
    let outcome = one_array(hip).env("HSA_XNACK", "1").env("UTPX_MODE", "MIRROR").finish();
    assert_placed(&outcome, "mirrored", 1);
    assert_eq!(outcome.simulator.get("link_kernel"), 0, "{outcome}");
}

#[e2e::test(hip)]
fn second_device_that_is_never_used_changes_nothing(hip: &Hip) {
    let outcome = one_array(hip).env("GPU_SIM_DEVICES", "2").finish();
    assert_placed(&outcome, "mirrored", 1);
    assert_eq!(outcome.simulator.get("link_kernel"), 0, "{outcome}");
}
