//! Every case of `tests/programs/cases.list`, on each of its legs.

use std::collections::BTreeSet;
use std::os::unix::process::ExitStatusExt;

use e2e::{Case, Leg, Run, cases_program, compile};

include!(concat!(env!("OUT_DIR"), "/cases.rs"));

fn check(name: &str, leg: Leg) {
    let case = Case::named(name);
    // Without root, userfaultfd reports fewer faults: the harder setting, and the usual one.
    let run = Run::unprivileged(&case.program().map_or_else(cases_program, compile));
    let run = case.environment().fold(run, |run, (name, value)| run.env(name, value));
    let outcome = run.arg(name).leg(leg).finish();
    if let Some(signal) = case.signal() {
        assert_eq!(outcome.status.signal(), Some(signal), "{outcome}");
        assert_eq!(outcome.stdout, "dying\n", "{outcome}");
        return;
    }
    outcome.assert_success();
    for bound in case.bounds(leg) {
        let value = outcome.simulator.find(bound.counter).or(outcome.agent.find(bound.counter));
        let holds = value.is_some_and(|value| bound.holds_for(value));
        assert!(holds, "expected {}\n{outcome}", bound.text);
    }
}

#[test]
fn the_list_and_the_program_have_the_same_cases() {
    let outcome = Run::new(cases_program()).arg("--list").finish();
    let compiled: BTreeSet<_> = outcome.assert_success().stdout.lines().collect();
    let listed = Case::all().filter(|case| case.program().is_none()).map(|case| case.name);
    assert_eq!(compiled, listed.collect());
}
