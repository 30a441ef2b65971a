//! Jobs that a return probe could harm: they live, or their owner is told why not.

use e2e::{Outcome, Program};
use serde_json::Value;

use crate::bench::Bench;

pub fn install_detours(bench: &Bench) {
    bench.install_with_driver(|| Program::new("trace/detours.cpp"), "detours");
}

fn bench() -> Bench {
    let bench = Bench::new();
    install_detours(&bench);
    bench
}

fn trace(bench: &Bench, words: &str) -> Outcome {
    bench.tracer().arg("--quiet").args(words.split(' ')).finish()
}

/// The evidence of the finding that a return probe did harm.
fn harm(process: &Value) -> Option<String> {
    let findings = process["findings"].as_array().unwrap();
    let finding = findings.iter().find(|it| it["kind"] == "return_probe")?;
    assert!(finding["remedy"].as_str().unwrap().contains("--no-returns"));
    Some(finding["evidence"].to_string())
}

#[test]
fn fibers_that_switch_inside_calls_live_where_the_kernel_has_sessions() {
    if e2e::needs_root() {
        return;
    }
    let bench = bench();
    let doctor = bench.run(e2e::tracer()).arg("doctor").finish().stdout;
    let has_sessions = doctor.lines().any(|it| it.contains("sessions") && it.contains("present"));
    for order in ["upwards", "downwards", "small"] {
        let outcome = trace(&bench, &format!("-- ./detours {order}"));
        let process = bench.process();
        assert!(outcome.stderr.contains("switched stacks inside"), "{outcome}");
        assert_eq!(outcome.status.success(), has_sessions, "{outcome}");
        assert_eq!(harm(&process).is_none(), has_sessions, "{process:#}");
        if has_sessions && order != "small" {
            let calls = &process["calls"]["cuGraphUpload"]["count"];
            assert_eq!([calls, &process["missed"]["unwatched_calls"]], [60, 59]);
            assert_eq!(process["verdict"], "unknown");
        }
    }
}

#[test]
fn harm_is_told_at_once_and_in_every_report_and_the_remedy_works() {
    if e2e::needs_root() {
        return;
    }
    let cases = [
        ("-- ./detours migrate", "lost its return address"),
        ("--perf-events -- ./detours upwards", "lost its return address"),
        ("-- ./detours exception", "aborted inside cuGraphUpload"),
        ("-- ./detours cancel", "ended inside cuGraphUpload"),
    ];
    for (words, cause) in cases {
        // Perf events stay in a file for a while, so each trace has its own.
        let (bench, other) = (bench(), bench());
        let outcome = trace(&bench, &format!("--record file {words}"));
        let is_told = |line: &str| line.contains(cause) && line.contains("--no-returns");
        assert!(outcome.stderr.lines().any(is_told), "{outcome}");
        assert!(harm(&bench.process()).is_some_and(|it| it.contains(cause)), "{words}");
        let replay = bench.run(e2e::tracer()).args(["report", "file"]).finish();
        assert!(
            replay.stdout.contains(cause) && replay.stdout.contains("--no-returns"),
            "{replay}"
        );

        let outcome = trace(&other, &format!("--no-returns {words}"));
        assert_eq!(outcome.assert_success().stderr, "");
    }
}

#[test]
fn a_job_that_ends_inside_a_call_for_its_own_reasons_is_not_blamed_on_a_probe() {
    if e2e::needs_root() {
        return;
    }
    let bench = bench();
    let script =
        "ulimit -c 0; for end in exit abort crash trap; do ./detours $end; done 2>/dev/null";
    let outcome = bench.trace_script(script).finish();
    let harms: Vec<_> = bench.report().iter().map(harm).collect();
    assert_eq!((&*outcome.stderr, harms), ("", vec![None; 4]));
}

#[test]
fn calls_after_a_longjmp_out_of_one_are_seen_to_their_end() {
    if e2e::needs_root() {
        return;
    }
    let bench = bench();
    assert_eq!(bench.trace("-- ./detours jump").stderr, "");
    let process = bench.process();
    assert_eq!(process["memory"]["device"]["live_bytes"], 4096);
    assert_eq!(process["verdict"], "ok");
}
