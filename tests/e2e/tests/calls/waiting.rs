//! Signal handlers and fibers that call the GPU while their thread is inside a wait for it.

use e2e::{Leg, Outcome, Program, Run};

fn run(case: &str, leg: Leg) -> Outcome {
    let program = Program::on_shim("calls/waiting.cpp").source("cases/main.cpp").build().unwrap();
    Run::new(program).arg(case).leg(leg).finish()
}

fn assert_right_and_still_mirrored(case: &str) {
    run(case, Leg::NoAgent).assert_success();
    for leg in [Leg::Same, Leg::Rewrite] {
        let outcome = run(case, leg);
        assert_ne!(outcome.assert_success().agent.get("mirrored"), 0, "{outcome}");
        assert_eq!((&*outcome.stderr, outcome.agent.get("demoted")), ("", 0), "{outcome}");
    }
}

#[e2e::test]
fn exit_handlers_can_use_and_free_a_mirror_after_a_signal_in_a_wait() {
    assert_right_and_still_mirrored("exit_from_handler");
}

#[e2e::test]
fn fibers_can_end_their_waits_in_any_order() {
    assert_right_and_still_mirrored("fibers");
}

#[e2e::test]
fn a_fiber_can_change_threads_in_a_wait() {
    assert_right_and_still_mirrored("fiber_changes_threads");
}
