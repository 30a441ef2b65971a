//! One address on HIP: where the start-up check passes, and what happens where it does not.

use std::time::{Duration, Instant};

use e2e::{Hip, Outcome, Run, Runtime};

e2e::main!();

/// Its kernel follows a pointer in a small struct to two arrays, which `rewrite` demotes.
fn linked(hip: &Hip) -> Run {
    let program = hip.cases_program().build().unwrap();
    hip.run_unprivileged(&program).arg("small_struct_leads_a_kernel_to_an_array").preloaded()
}

#[track_caller]
fn assert_one_address(outcome: &Outcome) {
    assert_eq!(outcome.assert_success().agent.lines[0]["addressing"], "same", "{outcome}");
    let counts = [outcome.agent.get("demoted"), outcome.simulator.get("evictions")];
    assert_eq!((counts, outcome.stderr.as_str()), ([0, 0], ""), "{outcome}");
}

#[track_caller]
fn assert_fell_back(outcome: &Outcome, cause: &str) {
    assert_eq!(outcome.assert_success().agent.lines[0]["addressing"], "rewrite", "{outcome}");
    let told: Vec<_> =
        outcome.warnings().into_iter().filter(|it| it.contains("`same` fails")).collect();
    let is_complete = |line: &str| line.contains(cause) && line.contains("stay on the host");
    assert!(matches!(told[..], [line] if is_complete(line)), "{outcome}");
}

#[e2e::test(hip)]
fn same_is_the_default_on_every_kind_of_machine_from_rocm_6(hip: &Hip) {
    if hip.runtime() == Runtime::Rocm5 {
        return assert_fell_back(&linked(hip).finish(), "ROCm 5.7");
    }
    for (name, value) in [
        ("GPU_SIM_CHIP", "gfx90a"),
        ("GPU_SIM_SVM", "0"),
        ("HSA_USE_SVM", "0"),
        ("GPU_SIM_LARGE_BAR", "1"),
        ("GPU_SIM_DEVICES", "2"),
        ("HSA_XNACK", "1"),
        ("HSA_ENABLE_SDMA", "0"),
        ("HSA_DISABLE_FRAGMENT_ALLOCATOR", "1"),
        // Buffers are aligned by their size, as on a gfx950.
        ("HSA_MAX_VA_ALIGN", "18"),
    ] {
        eprintln!("{name}={value}");
        assert_one_address(&linked(hip).env(name, value).finish());
    }
}

/// This runtime takes its addresses from one range that it reserved as it started.
#[e2e::test]
fn runtime_that_picks_its_own_addresses_gets_rewrite() {
    let run = linked(Hip::require(Runtime::Rocm6)).env("HSA_RESERVE_SVM", "1");
    assert_fell_back(&run.finish(), "address");
}

#[e2e::test]
fn start_up_check_that_does_not_finish_gives_way_to_rewrite() {
    let (run, start) = (linked(Hip::require(Runtime::Rocm6)), Instant::now());
    assert_fell_back(&run.env("GPU_SIM_STALL_MS", "11000").finish(), "time");
    assert!(start.elapsed() > Duration::from_secs(10));
}

#[e2e::test(hip)]
fn steady_loop_causes_no_eviction(hip: &Hip) {
    let program = hip.compile("hip/stream.hip");
    for svm in ["1", "0"] {
        for faults in ["userfaultfd", "mprotect"] {
            let run = hip.run(&program).preloaded().env("UTPX_FAULTS", faults);
            let outcome = run.env("GPU_SIM_SVM", svm).finish();
            let simulator = &outcome.assert_success().simulator;
            let counts = ["evictions", "link_kernel"].map(|name| simulator.get(name));
            assert_eq!(counts, [0, 0], "{outcome}");
        }
    }
}
