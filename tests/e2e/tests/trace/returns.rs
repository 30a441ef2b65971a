//! Jobs that a return probe could harm: they survive, or the report gives the cause.

use e2e::{Outcome, Program};
use serde_json::Value;

use crate::workdir::Workdir;

pub fn install_detours(workdir: &Workdir) {
    workdir.install_with_driver(|| Program::new("trace/detours.cpp"), "detours");
}

fn workdir() -> Workdir {
    let workdir = Workdir::new();
    install_detours(&workdir);
    workdir
}

fn trace(workdir: &Workdir, words: &str) -> Outcome {
    workdir.tracer().arg("--quiet").args(words.split(' ')).finish()
}

/// The evidence of the finding that a return probe did harm.
fn harm(process: &Value) -> Option<String> {
    let findings = process["findings"].as_array().unwrap();
    let finding = findings.iter().find(|it| it["kind"] == "return_probe")?;
    assert!(finding["remedy"].as_str().unwrap().contains("--no-returns"));
    Some(finding["evidence"].to_string())
}

#[e2e::test(root)]
fn fibers_that_switch_inside_calls_survive_where_the_kernel_has_uprobe_sessions() {
    let workdir = workdir();
    let doctor = workdir.run(e2e::tracer()).arg("doctor").finish().stdout;
    let has_sessions = doctor.lines().any(|it| it.contains("sessions") && it.contains("present"));
    for order in ["upwards", "downwards", "small"] {
        let outcome = trace(&workdir, &format!("-- ./detours {order}"));
        let process = workdir.process();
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

#[e2e::test(root)]
fn harm_is_reported_at_once_and_in_every_report_and_the_remedy_works() {
    let cases = [
        ("-- ./detours migrate", "lost its return address"),
        ("--perf-events -- ./detours upwards", "lost its return address"),
        ("-- ./detours exception", "aborted inside cuGraphUpload"),
        ("-- ./detours cancel", "ended inside cuGraphUpload"),
    ];
    for (words, cause) in cases {
        // Perf events stay in a file for a while, so each trace has its own.
        let (workdir, other) = (workdir(), workdir());
        let outcome = trace(&workdir, &format!("--record file {words}"));
        let is_reported = |line: &str| line.contains(cause) && line.contains("--no-returns");
        assert!(outcome.stderr.lines().any(is_reported), "{outcome}");
        assert!(harm(&workdir.process()).is_some_and(|it| it.contains(cause)), "{words}");
        let replay = workdir.run(e2e::tracer()).args(["report", "file"]).finish();
        assert!(
            replay.stdout.contains(cause) && replay.stdout.contains("--no-returns"),
            "{replay}"
        );

        let outcome = trace(&other, &format!("--no-returns {words}"));
        assert_eq!(outcome.assert_success().stderr, "");
    }
}

#[e2e::test(root)]
fn a_job_that_ends_inside_a_call_for_its_own_reasons_is_not_blamed_on_a_probe() {
    let workdir = workdir();
    let script =
        "ulimit -c 0; for end in exit abort crash trap; do ./detours $end; done 2>/dev/null";
    let outcome = workdir.trace_script(script).finish();
    let harms: Vec<_> = workdir.report().iter().map(harm).collect();
    assert_eq!((&*outcome.stderr, harms), ("", vec![None; 4]));
}

#[e2e::test(root)]
fn calls_after_a_longjmp_out_of_one_are_seen_to_their_end() {
    let workdir = workdir();
    assert_eq!(workdir.trace("-- ./detours jump").stderr, "");
    let process = workdir.process();
    assert_eq!(process["memory"]["device"]["live_bytes"], 4096);
    assert_eq!(process["verdict"], "ok");
}
