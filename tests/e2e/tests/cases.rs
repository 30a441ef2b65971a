//! Every listed case, on each of its runtimes and legs.

use std::collections::BTreeSet;

use e2e::{
    Case, Hip, Leg, Run, Runtime, Setup, Target, cannot_run, cases_program, may_lock_memory,
    needs_root,
};

include!(concat!(env!("OUT_DIR"), "/cases.rs"));

fn check(name: &str, runtime: Runtime, leg: Leg, setup: Setup) {
    let case = Case::named(name).on(runtime);
    if setup.root && needs_root() {
        return;
    }
    if case.locks_memory() && !may_lock_memory() {
        return cannot_run("it needs CAP_IPC_LOCK");
    }
    let target = match runtime {
        Runtime::Cuda => Some(Target::Cuda),
        _ => Hip::or_skip(runtime).map(Target::Hip),
    };
    if let Some(Err(error)) = target.map(|target| target.check_with(&case, leg, setup)) {
        panic!("{error:#}");
    }
}

fn assert_has_the_listed_cases(program: Run, runtime: Runtime) {
    let outcome = program.arg("--list").finish();
    let compiled: BTreeSet<_> = outcome.assert_success().stdout.lines().collect();
    let listed =
        Case::all().filter(|case| case.program().is_none() && case.is_written_for(runtime));
    assert_eq!(compiled, listed.map(|case| case.name).collect());
}

#[test]
fn the_list_and_the_cuda_program_have_the_same_cases() {
    assert_has_the_listed_cases(Run::new(cases_program()), Runtime::Cuda);
}

#[test]
fn the_lists_and_the_hip_program_have_the_same_cases() {
    let Some(hip) = Hip::or_skip(Runtime::Rocm6) else { return };
    assert_has_the_listed_cases(hip.run(hip.cases_program().build().unwrap()), hip.runtime());
}
