//! `--record` and `report`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use e2e::{Outcome, Run, eventually};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::events::events;
use crate::workdir::{Workdir, kernels};

/// A recording in the first format, and the report that the release which made it gave.
fn fixture(name: &str) -> PathBuf {
    e2e::workspace().join("tests/recordings").join(name)
}

fn report(file: &Path, options: &str) -> Outcome {
    Run::new(e2e::tracer()).arg("report").arg(file).args(options.split_whitespace()).finish()
}

fn json(file: &Path, options: &str) -> Value {
    serde_json::from_str(&report(file, options).assert_success().stdout).unwrap()
}

/// Later releases may add fields, and reword what is meant for people.
#[track_caller]
fn assert_includes(actual: &Value, expected: &Value, path: &str) {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) => {
            let kept = fields
                .iter()
                .filter(|(name, _)| !["evidence", "summary", "remedy"].contains(&name.as_str()));
            kept.for_each(|(name, value)| {
                assert_includes(&actual[name], value, &format!("{path}/{name}"))
            });
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            actual.iter().zip(expected).for_each(|(a, b)| assert_includes(a, b, path));
        }
        _ => assert_eq!(actual, expected, "at {path}"),
    }
}

#[e2e::test(root)]
fn a_recording_gives_the_report_and_the_events_that_its_trace_gave() {
    let workdir = Workdir::new();
    let script = "for part in names copies memory exec shapes; do ./workload $part; done";
    let tracer = workdir
        .tracer()
        .args(["--record", "file", "--events", "--stacks", "--", "sh", "-c", script]);
    let printed = events(&tracer.finish().assert_success().stderr);
    let replayed = json(&workdir.path("file"), "--format json");
    assert_eq!(replayed["processes"], json!(workdir.report()));
    assert_eq!(
        replayed["recording"],
        json!({"cut_short": false, "unread_bytes": 0, "skipped_records": 0})
    );
    assert_eq!(events(&report(&workdir.path("file"), "--format json --events").stdout), printed);
}

#[e2e::test]
fn a_recording_of_the_first_format_opens_whole() {
    let expected = serde_json::from_slice(&fs::read(fixture("v1.json")).unwrap()).unwrap();
    assert_includes(&json(&fixture("v1.utpx"), "--format json"), &expected, "");
}

#[e2e::test]
fn a_recording_that_is_cut_or_damaged_anywhere_opens_up_to_there() {
    let (whole, directory) = (fs::read(fixture("v1.utpx")).unwrap(), tempfile::tempdir().unwrap());
    let (file, mut most) = (directory.path().join("file"), 0);
    for len in (300..whole.len()).step_by(whole.len() / 20) {
        fs::write(&file, &whole[..len]).unwrap();
        let (cut, listed) =
            (json(&file, "-f json"), events(&report(&file, "-f json --events").stdout));
        let calls = cut["processes"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|it| it["calls"].as_object().unwrap().values());
        assert_eq!(
            calls.map(|it| it["count"].as_u64().unwrap()).sum::<u64>(),
            listed.len() as u64,
            "{len}"
        );
        assert!(cut["recording"]["cut_short"] == true && listed.len() >= most, "{len}");
        most = listed.len();

        let mut damaged = whole.clone();
        damaged[len] ^= 0x10;
        fs::write(&file, damaged).unwrap();
        assert_eq!(json(&file, "-f json")["processes"], cut["processes"], "{len}");
    }
    assert!(most > 50, "{most}");
}

#[e2e::test]
fn a_file_that_is_not_a_recording_gets_one_line() {
    let (whole, directory) = (fs::read(fixture("v1.utpx")).unwrap(), tempfile::tempdir().unwrap());
    let later = [&whole[..8], &[2, 0, 0, 0], &whole[12..]].concat();
    let cases: [(&[u8], _); 4] = [
        (b"{}", "not a recording"),
        (b"", "nothing was recorded"),
        (&whole[..20], "nothing was recorded"),
        (&later, "version 2"),
    ];
    for (bytes, phrase) in cases {
        fs::write(directory.path().join("file"), bytes).unwrap();
        let outcome = report(&directory.path().join("file"), "");
        assert_eq!(
            (outcome.status.code(), outcome.stderr.lines().count()),
            (Some(125), 1),
            "{outcome}"
        );
        assert!(outcome.stderr.contains(phrase), "{outcome}");
    }
    let onto_itself = report(
        &directory.path().join("file"),
        &format!("-o {}/./file", directory.path().display()),
    );
    assert_eq!(
        (onto_itself.status.code(), fs::read(directory.path().join("file")).unwrap()),
        (Some(2), later)
    );
}

#[e2e::test(root)]
fn a_recording_outlives_a_killed_tracer() {
    let workdir = Workdir::new();
    let mut target = workdir.serve();
    let mut tracer =
        workdir.tracer().args(["--record", "file", "--pid"]).arg(target.pid().to_string()).spawn();
    tracer.wait_for("tracing pid");
    target.send_line("25");
    eventually(|| report(&workdir.path("file"), "--events free").stdout.contains("cuMemFree"));
    tracer.signal(Signal::SIGKILL);
    tracer.finish();
    assert_eq!(kernels(&json(&workdir.path("file"), "-f json")["processes"][0]), [("tick()", 25)]);
    assert!(report(&workdir.path("file"), "").stdout.contains("missed: the end of the trace"));
    target.finish().assert_success();
}

#[e2e::test(root)]
fn a_full_disk_ends_the_recording_and_not_the_trace() {
    let workdir = Workdir::new();
    let script = r#"mkdir small && mount -t tmpfs -o size=16k none small || exit
        "$0" -f json -o report.json --record small/file -- ./workload launches 2000; echo $?; cp small/file ."#;
    let outcome =
        workdir.run("unshare").args(["--mount", "sh", "-c", script]).arg(e2e::tracer()).finish();
    assert_eq!(
        (outcome.stdout.as_str(), outcome.stderr.lines().count()),
        ("125\n", 1),
        "{outcome}"
    );
    assert!(outcome.stderr.contains("No space left"), "{outcome}");
    assert_eq!(workdir.process()["launches"], 2000);
    let launches =
        json(&workdir.path("file"), "-f json")["processes"][0]["launches"].as_u64().unwrap();
    assert!((100..2000).contains(&launches), "{launches}");
}

#[e2e::test]
fn a_timeline_has_a_slice_for_each_call_and_follows_live_memory() {
    let (file, report) = (fixture("v1.utpx"), json(&fixture("v1.utpx"), "-f json"));
    let timeline = json(&file, "--format perfetto");
    let of = |phase: &'static str| {
        timeline["traceEvents"].as_array().unwrap().iter().filter(move |it| it["ph"] == phase)
    };
    assert_eq!(of("X").count(), events(&self::report(&file, "-f json --events").stdout).len());
    assert!(of("X").any(|it| it["name"] == "tick()" && it["args"]["grid"] == json!([7, 3, 2])));
    let leaker = report["processes"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["arguments"][1] == "spread")
        .unwrap();
    let last = of("C").rfind(|it| it["pid"] == leaker["pid"]).unwrap();
    assert_eq!(last["args"]["live bytes"], leaker["memory"]["device"]["live_bytes"]);
}

#[e2e::test]
fn every_rendering_keeps_a_process_s_text_plain() {
    for options in [
        "",
        "-f json",
        "--events",
        "-f json --events",
        "-f perfetto",
        "-f flamegraph --weight calls",
    ] {
        let text = report(&fixture("v1.utpx"), options).assert_success().stdout.clone();
        assert!(text.contains(r"x1b[2J"), "{options}");
        assert!(!text.contains(|c: char| (c.is_control() && !c.is_ascii_whitespace()) || c == '\u{fffd}'), "{options}");
    }
}

#[e2e::test]
fn a_flame_graph_has_the_stacks_and_the_kernels_with_their_weights() {
    let drawn =
        |weight| report(&fixture("v1.utpx"), &format!("-f flamegraph --weight {weight}")).stdout;
    let calls = drawn("calls");
    for title in
        ["<title>first (7 calls", "<title>add&lt;float&gt;(float*) (", "<title>a&quot;b\\x0a"]
    {
        assert!(calls.contains(title), "{title}");
    }
    assert!(drawn("outstanding").contains("<title>hold (3,145,728 bytes"));
}

#[e2e::test(root)]
fn an_old_recording_stays_if_the_command_never_starts_and_a_new_one_is_private() {
    let workdir = Workdir::new();
    fs::write(workdir.path("file"), "old").unwrap();
    assert_eq!(
        workdir.tracer().args(["--record", "file", "--", "./none"]).finish().status.code(),
        Some(127)
    );
    assert_eq!(fs::read(workdir.path("file")).unwrap(), b"old");
    workdir.trace("--record file -- true");
    assert_eq!(json(&workdir.path("file"), "-f json")["recording"]["cut_short"], false);
    assert_eq!(fs::metadata(workdir.path("file")).unwrap().mode() & 0o777, 0o600);
}
