//! Each call that the agent makes, to the driver or to the system, fails in turn.

use std::collections::BTreeMap;
use std::path::Path;

use e2e::{Leg, Outcome, Program, Run};

e2e::main!();

/// What the simulator and `fail_call.c` print, before the name of the call that they fail.
const INJECTED: &str = "injected: ";

/// Prime, so that it does not alias with calls that come in groups. The seed chooses the offset.
const STRIDE: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Termination {
    RightValues,
    ErrorSeenByProgram,
    StoppedWithMessage,
}

/// `None` for a wrong value or a silent crash.
fn termination(outcome: &Outcome) -> Option<Termination> {
    let printed = |text| outcome.stderr.contains(text);
    if printed("with i = ") {
        None
    } else if outcome.status.success() {
        Some(Termination::RightValues)
    } else if outcome.was_stopped() {
        Some(Termination::StoppedWithMessage)
    } else {
        (outcome.status.code() == Some(1) && printed(", not 0"))
            .then_some(Termination::ErrorSeenByProgram)
    }
}

fn life(program: &Path, shim: &Path, leg: Leg, faults: &str) -> Run {
    let preloads = format!("{} {}", e2e::agent().display(), shim.display());
    Run::new(program)
        .leg(leg)
        .env("LD_PRELOAD", preloads)
        .env("UTPX_FAULTS", faults)
        .env("GPU_SIM_MEMORY_MIB", "16")
        .env("GPU_SIM_LAG_US", "200")
}

/// Counts `variable` up, until the program ends before that call.
fn fail_each_call(variable: &str, leg: Leg, faults: &str) {
    let program = Program::on_shim("stress/life.cpp").build().unwrap();
    let shim = Program::new("stress/fail_call.c").library().build().unwrap();
    let mut counts: BTreeMap<Termination, u32> = BTreeMap::new();
    let mut bad = String::new();
    for point in e2e::sampled_steps(STRIDE) {
        let outcome = life(&program, &shim, leg, faults).env(variable, point.to_string()).finish();
        if !outcome.stderr.contains(INJECTED) {
            let agent = &outcome.assert_success().agent;
            assert!(agent.get("faults") > 0 && agent.get("demoted") == 1, "{outcome}");
            assert!(point > 20, "only {point} calls were seen");
            break;
        }
        match termination(&outcome) {
            Some(kind) => *counts.entry(kind).or_default() += 1,
            None => bad += &format!("{variable}={point}: {}\n{}\n", outcome.status, outcome.stderr),
        }
    }
    println!("{variable}, {}, {faults}: {counts:?}", leg.name());
    assert!(bad.is_empty(), "{bad}");
    // An agent that stopped the program at every failure would satisfy the check above.
    let recovered = counts.contains_key(&Termination::RightValues);
    assert!(recovered, "the program survived none of the failures: {counts:?}");
}

#[e2e::test]
fn no_failed_driver_call_goes_unnoticed_with_userfaultfd() {
    fail_each_call("GPU_SIM_FAIL_CALL", Leg::Same, "userfaultfd");
}

#[e2e::test]
fn no_failed_driver_call_goes_unnoticed_with_mprotect() {
    fail_each_call("GPU_SIM_FAIL_CALL", Leg::Rewrite, "mprotect");
}

#[e2e::test]
fn no_failed_system_call_goes_unnoticed_with_userfaultfd() {
    fail_each_call("FAIL_SYSTEM_CALL", Leg::Rewrite, "userfaultfd");
}

#[e2e::test]
fn no_failed_system_call_goes_unnoticed_with_mprotect() {
    fail_each_call("FAIL_SYSTEM_CALL", Leg::Same, "mprotect");
}
