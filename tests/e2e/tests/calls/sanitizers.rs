//! A sanitizer reports the program's mistakes under the agent, and nothing else.

use std::path::{Path, PathBuf};

use e2e::{Leg, Outcome, Program, Run};

fn build(flags: &[&str]) -> PathBuf {
    flags.iter().copied().fold(Program::new("calls/sanitized.c"), Program::flag).build().unwrap()
}

/// Looking up the names in a report takes seconds.
fn quick(run: Run) -> Run {
    run.env("LSAN_OPTIONS", "symbolize=0")
}

#[track_caller]
fn assert_clean(outcome: &Outcome) {
    assert_eq!(outcome.assert_success().agent.get("mirrored"), 3, "{outcome}");
    assert!(!outcome.stderr.contains("Sanitizer"), "{outcome}");
}

fn assert_only_the_program_s_leaks(program: &Path) {
    for leg in [Leg::Same, Leg::Rewrite] {
        assert_clean(&quick(Run::new(program)).leg(leg).finish());
    }
    let leaky = quick(Run::new(program)).arg("leak").leg(Leg::Same).finish();
    assert!(leaky.stderr.contains(": 2468 byte(s) leaked in 2 allocation(s)"), "{leaky}");
}

#[e2e::test]
fn only_the_program_s_leaks_are_reported_with_each_runtime() {
    assert_only_the_program_s_leaks(&build(&["-fsanitize=address"]));
    assert_only_the_program_s_leaks(&build(&["-fsanitize=address", "-static-libasan"]));
    assert_only_the_program_s_leaks(&build(&["-fsanitize=leak"]));
}

#[e2e::test]
fn a_call_in_progress_at_exit_leaks_nothing() {
    let program = build(&["-fsanitize=address"]);
    assert_clean(&quick(Run::new(program)).arg("busy").leg(Leg::Same).finish());
}

#[e2e::test]
fn the_program_s_own_options_hold_under_run() {
    let program = build(&["-fsanitize=address", "-DOWN_OPTIONS"]);
    let run = || quick(Run::new(e2e::tracer())).args(["run", "--"]).arg(&program);
    assert_clean(&run().env("UTPX_FAULTS", "mprotect").finish());
    for (options, status) in [("", 42), ("exitcode=43", 43)] {
        let outcome = run().arg("overflow").env("ASAN_OPTIONS", options).finish();
        assert!(outcome.stderr.contains("heap-buffer-overflow"), "{outcome}");
        assert_eq!(outcome.status.code(), Some(status), "{outcome}");
    }
}

#[e2e::test]
fn only_the_program_s_races_are_reported() {
    let program = build(&["-fsanitize=thread"]);
    // The sanitizer cannot see the simulator's locks either.
    let list = e2e::workspace().join("tests/programs/calls/simulator.supp");
    let options = format!("symbolize=0:suppressions='{}'", list.display());
    // It cannot start where addresses are too random.
    let run = || Run::new("setarch").arg("-R").arg(&program).env("TSAN_OPTIONS", &options);
    assert_clean(&run().leg(Leg::Same).finish());
    let racy = run().arg("race").leg(Leg::Same).finish();
    assert!(racy.stderr.contains("ThreadSanitizer: data race"), "{racy}");
}

/// Only that allocator reports a block's size exactly.
#[e2e::test]
fn glibc_s_debugging_allocator_gets_its_blocks_back() {
    let preloads = format!("{} libc_malloc_debug.so.0", e2e::agent().display());
    let run = Run::new(e2e::compile("calls/allocates.c")).env("LD_PRELOAD", preloads);
    run.env("MALLOC_CHECK_", "3").finish().assert_success();
}
