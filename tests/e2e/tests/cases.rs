//! Every listed case, in this run's sample of its runtimes, legs and setups.

use std::collections::BTreeSet;

use e2e::{Case, Combination, Hip, Run, Runtime, Target, Test, cases_program};

e2e::main!(Case::all().flat_map(tests_of).collect());

fn tests_of(case: Case) -> impl Iterator<Item = Test> {
    Combination::all(&case).into_iter().map(move |combination| {
        let name = case.name;
        Test::new(format!("{name}::{combination}"), move || check(name, combination))
            .sampled(e2e::is_whole_matrix() || combination.is_sampled(&case, e2e::seed()))
    })
}

fn check(name: &str, Combination { runtime, leg, setup }: Combination) {
    let case = Case::named(name).on(runtime);
    if setup.root {
        e2e::require_root();
    }
    if case.locks_memory() {
        e2e::require_unlimited_mlock();
    }
    let target = match runtime {
        Runtime::Cuda => Target::Cuda,
        _ => Target::Hip(Hip::require(runtime)),
    };
    e2e::or_fail(target.check_with(&case, leg, setup));
}

fn assert_has_the_listed_cases(program: Run, runtime: Runtime) {
    let outcome = program.arg("--list").finish();
    let compiled: BTreeSet<_> = outcome.assert_success().stdout.lines().collect();
    let listed = Case::all().filter(|case| case.program().is_none() && case.is_built_for(runtime));
    assert_eq!(compiled, listed.map(|case| case.name).collect());
}

#[e2e::test]
fn the_list_and_the_cuda_program_have_the_same_cases() {
    assert_has_the_listed_cases(Run::new(cases_program()), Runtime::Cuda);
}

#[e2e::test]
fn the_lists_and_the_hip_program_have_the_same_cases() {
    let hip = Hip::require(Runtime::Rocm6);
    assert_has_the_listed_cases(hip.run(hip.cases_program().build().unwrap()), hip.runtime());
}
