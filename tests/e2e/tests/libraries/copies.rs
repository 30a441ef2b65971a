//! Two copies of a GPU library in one process.

use e2e::{Hip, HipProgram, Leg, Outcome, Program, Run, simulator};

use crate::{assert_mirrored, build, named, steps, under_agent};

fn two_drivers(plan: &str) -> Run {
    steps(&format!("open libcuda.so.1 open ./second {plan}"))
        .beside(&named("second", &simulator()).0)
}

#[track_caller]
fn assert_as_without_agent(run: impl Fn() -> Run, leg: Leg) -> Outcome {
    let (plain, outcome) = (run().leg(Leg::NoAgent).finish(), run().leg(leg).finish());
    assert_eq!(outcome.assert_success().stdout, plain.assert_success().stdout, "{outcome}");
    assert_eq!(outcome.simulator.get("managed_allocations"), 0, "{outcome}");
    outcome
}

#[track_caller]
fn assert_demoted_for_the_copy(outcome: &Outcome) {
    assert_eq!(outcome.agent.get("demoted"), 1, "{outcome}");
    assert!(matches!(outcome.warnings()[..], [it] if it.contains("two copies")), "{outcome}");
}

#[e2e::test]
fn a_copy_that_does_no_work_costs_the_other_nothing() {
    for plan in ["start other use", "other start other use"] {
        assert_mirrored(&under_agent(two_drivers(plan)), 1);
    }
}

#[e2e::test]
fn one_driver_s_array_behaves_in_the_other_as_it_does_without_the_agent() {
    let plan = "allocate launch other start try-free shift try-launch other launch check try-free";
    for (first, leg) in [("", Leg::Same), ("other ", Leg::Rewrite)] {
        let run = || two_drivers(&format!("{first}{plan}"));
        assert_demoted_for_the_copy(&assert_as_without_agent(run, leg));
    }
}

#[e2e::test]
fn mirrors_are_demoted_for_a_copy_that_cannot_be_hooked() {
    let unknown = build(Program::new("libraries/unknown_driver.c").library());
    let run =
        steps("open libcuda.so.1 allocate launch open ./unknown_driver other launch check use");
    let outcome = run.beside(&unknown).preloaded().finish();
    let counts = ["mirrored", "demoted", "native"].map(|name| outcome.agent.get(name));
    assert_eq!(counts, [1, 1, 1], "{outcome}");
    assert!(outcome.assert_success().warnings()[0].contains("cannot hook"), "{outcome}");
}

#[e2e::test(hip)]
fn one_runtime_s_array_is_right_in_the_other(hip: &Hip) {
    let module = HipProgram::companion(hip, "pointer_first.hsaco").unwrap().build().unwrap();
    let program = hip.compile("libraries/runtimes.hip");
    for case in ["first_owns", "second_owns"] {
        let run = || hip.run(&program).beside(&module).arg(case);
        assert_demoted_for_the_copy(&assert_as_without_agent(run, Leg::Rewrite));
    }
}
