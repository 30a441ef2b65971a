//! The runner's own results. Each test runs this binary again, with the examples below added.

use std::{env, fs};

use e2e::{Outcome, Run, Test};

e2e::main!(if env::var_os(WITH_EXAMPLES).is_some() { examples() } else { Vec::new() });

const WITH_EXAMPLES: &str = "E2E_RUNNER_EXAMPLES";

fn examples() -> Vec<Test> {
    vec![
        Test::new("example::passes", || ()),
        Test::new("example::fails", || panic!("a wrong value")),
        Test::new("example::lacks_a_tool", || e2e::skip("it needs a tool")),
        Test::new("example::needs_root", e2e::require_root),
        Test::new("example::passes_outside_the_sample", || ()).sampled(false),
    ]
}

/// As an ordinary user, outside CI and `cargo xtask test`.
fn run(arguments: &str) -> Run {
    let run = Run::unprivileged(&env::current_exe().unwrap()).args(arguments.split(' '));
    run.env(WITH_EXAMPLES, "1").with(|command| {
        for name in ["CI", e2e::DEFERRED_TESTS, e2e::QUICK, e2e::SEED] {
            command.env_remove(name);
        }
    })
}

#[track_caller]
fn assert_prints(outcome: &Outcome, succeeds: bool, texts: &[&str]) {
    assert_eq!(outcome.status.success(), succeeds, "{outcome}");
    assert!(texts.iter().all(|text| outcome.stdout.contains(text)), "{texts:?}: {outcome}");
}

#[e2e::test]
fn a_test_that_cannot_run_is_ignored_with_its_reason_and_fails_in_ci() {
    let both = || run("example::lacks_a_tool example::needs_root");
    let reasons = ["it needs a tool", "it needs root"];
    let ignored = [&reasons[..], &["0 passed; 0 failed; 2 ignored"]].concat();
    assert_prints(&both().finish(), true, &ignored);
    let failed = [&reasons[..], &["0 passed; 2 failed; 0 ignored"]].concat();
    assert_prints(&both().env("CI", "true").finish(), false, &failed);
}

#[e2e::test]
fn a_test_that_needs_root_is_deferred_even_in_ci() {
    let list = tempfile::NamedTempFile::new().unwrap();
    Run::new("chmod").arg("666").arg(list.path()).finish().assert_success();
    let run = run("example::needs_root").env("CI", "true").env(e2e::DEFERRED_TESTS, list.path());
    assert_prints(&run.finish(), true, &["deferred", "0 passed; 0 failed; 1 ignored"]);
    let deferred = fs::read_to_string(&list).unwrap();
    assert!(
        deferred.starts_with('/') && deferred.ends_with("\texample::needs_root\n"),
        "{deferred}"
    );
}

#[e2e::test]
fn a_failure_shows_its_message_its_line_and_the_seed() {
    let outcome = run("example::fails").env(e2e::SEED, "4711").finish();
    assert_prints(&outcome, false, &["a wrong value", "tests/runner.rs:", "E2E_SEED=4711"]);
}

#[e2e::test]
fn a_test_outside_the_sample_runs_only_by_its_exact_name() {
    assert_prints(&run("example::passes").finish(), true, &[" 1 passed"]);
    let exact = run("--exact example::passes example::passes_outside_the_sample");
    assert_prints(&exact.finish(), true, &[" 2 passed"]);
}
