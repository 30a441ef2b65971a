//! `utpx-trace inspect`, on what the HIP compilers make and on files that are no such thing.

use std::fs;
use std::path::{Path, PathBuf};

use e2e::{Hip, HipProgram, Outcome, Run, Runtime};
use serde_json::{Value, json};

e2e::main!();

fn built(hip: &Hip, name: &str) -> PathBuf {
    HipProgram::companion(hip, name).unwrap().build().unwrap()
}

fn bytes_of(hip: &Hip, name: &str) -> Vec<u8> {
    fs::read(built(hip, name)).unwrap()
}

fn inspect(file: &Path, format: &str) -> Outcome {
    Run::new(e2e::tracer()).args(["inspect", "--format", format]).arg(file).finish()
}

fn inspect_bytes(bytes: &[u8], format: &str) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    inspect(file.path(), format)
}

#[track_caller]
fn report(outcome: &Outcome) -> Value {
    serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome}"))
}

#[track_caller]
fn assert_refused(outcome: &Outcome, phrase: &str) {
    let Outcome { status, stdout, stderr, .. } = outcome;
    assert_eq!(
        (status.code(), stdout.as_str(), stderr.lines().count()),
        (Some(125), "", 1),
        "{outcome}"
    );
    assert!(
        stderr.starts_with("utpx-trace: cannot inspect ") && stderr.contains(phrase),
        "{outcome}"
    );
}

/// Replaces every occurrence with as many bytes.
fn edited(mut bytes: Vec<u8>, from: &[u8], to: &[u8]) -> Vec<u8> {
    let places: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(from)).collect();
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| bytes[at..][..from.len()].copy_from_slice(to));
    bytes
}

/// Two bundles, as a linker lays out two translation units.
fn linked(mut first: Vec<u8>, second: &[u8]) -> Vec<u8> {
    first.resize(first.len().next_multiple_of(4096), 0);
    [&first, second].concat()
}

#[e2e::test(hip)]
fn every_kind_of_file_shows_its_kernels_layouts(hip: &Hip) {
    let (pointer, value) =
        (|at| json!([at, 8, "pointer"]), |at, size| json!([at, size, "by value"]));
    for (file, name, arguments) in [
        (hip.compile("trace/hip_workload.hip"), "bump(int*)", vec![pointer(0)]),
        (built(hip, "put_first.so"), "put((anonymous namespace)::Product)", vec![value(0, 16)]),
        (built(hip, "pointer_first.hsaco"), "put", vec![pointer(0), value(8, 4)]),
        (built(hip, "pointer_last.elf"), "put", vec![value(0, 4), value(4, 4), pointer(8)]),
    ] {
        let report = report(inspect(&file, "json").assert_success());
        assert_eq!((&report["schema"], &report["unreadable"]), (&json!(1), &json!([])));
        let mut kernels = report["kernels"].as_array().unwrap().iter();
        let kernel = kernels.find(|kernel| kernel["name"] == name).expect(name);
        let all = kernel["layouts"][0]["arguments"].as_array().unwrap().iter();
        let explicit = all.filter(|it| it["hidden"] == false);
        let found: Vec<_> =
            explicit.map(|it| json!([it["offset"], it["size"], it["kind"]])).collect();
        assert_eq!((found, &kernel["unknown_layout"]), (arguments, &Value::Null), "{name}");
    }
}

#[e2e::test(hip)]
fn a_layout_is_shown_once_for_all_its_architectures(hip: &Hip) {
    let bundle = bytes_of(hip, "pointer_first.hsaco");
    let file = linked(edited(bundle.clone(), b"gfx90a", b"gfx908"), &bundle);
    let text = inspect_bytes(&file, "text").assert_success().stdout.clone();
    let version = if hip.runtime() == Runtime::Rocm5 { 4 } else { 5 };
    let targets = format!("gfx908 (v{version}), gfx90a (v{version})");
    let table = "    offset  size  kind\n         0     8  pointer\n         8     4  by value\n";
    assert!(text.contains(&format!(": 1 kernel for {targets}\n\nput\n  {targets}: ")), "{text}");
    assert_eq!((text.matches(table).count(), text.matches("hidden_").count()), (1, 0), "{text}");
}

#[e2e::test(hip)]
fn kernels_that_the_agent_cannot_translate_are_marked(hip: &Hip) {
    let bundle = || bytes_of(hip, "pointer_first.hsaco");
    let value_at = |offset: u8| [b"\xa7.offset", &[offset][..], b"\xa5.size\x04"].concat();
    let moved = |offset| edited(bundle(), &value_at(8), &value_at(offset));
    let shorter = edited(bundle(), b"\xa5.size\x04", b"\xa5.size\x02");
    for (file, why) in [
        (edited(bundle(), b"by_value", b"\x1b[2Jkind"), r"an argument is of the kind \x1b[2Jkind"),
        (moved(4), "its metadata is unsound"),
        (linked(bundle(), &shorter), "two different kernels have this name"),
    ] {
        let text = inspect_bytes(&file, "text").assert_success().stdout.clone();
        assert!(text.contains(&format!("\nput\n  unknown layout: {why}")), "{text}");
        assert!(text.contains("\n1 of unknown layout") && !text.contains('\x1b'), "{text}");
    }
}

#[e2e::test(hip)]
fn damage_is_named_and_hides_only_its_own_part(hip: &Hip) {
    let (bundle, library) = (bytes_of(hip, "pointer_first.hsaco"), bytes_of(hip, "put_first.so"));
    for whole in [&bundle, &library] {
        assert_refused(&inspect_bytes(&whole[..whole.len() * 3 / 4], "text"), "cut short");
    }
    let corrupt = edited(bundle.clone(), b"AMDGPU\0", b"AMDCPU\0");
    assert_refused(&inspect_bytes(&corrupt, "text"), "is corrupt");

    let outcome = inspect_bytes(&linked(corrupt, &bundle), "json");
    let error = "the code object is corrupt: it has no metadata note";
    let unreadable = json!([{"unit": 0, "architecture": "gfx90a", "error": error}]);
    let report = report(&outcome);
    assert_eq!(
        (&report["unreadable"], &report["kernels"][0]["name"]),
        (&unreadable, &json!("put"))
    );
    assert_eq!((outcome.status.code(), outcome.stderr.lines().count()), (Some(1), 1));
}

#[e2e::test]
fn an_ordinary_user_can_inspect_into_a_closed_pipe() {
    let hip = Hip::require(Runtime::Rocm5);
    for format in ["text", "json"] {
        let (_, closed) = std::io::pipe().unwrap();
        let run = Run::unprivileged(&e2e::tracer()).beside(&built(hip, "put_first.so"));
        let run = run.args(["inspect", "put_first.so", "--format", format]);
        let outcome = run.with(|command| _ = command.stdout(closed)).finish();
        assert_eq!(outcome.assert_success().stderr, "");
    }
}

#[e2e::test]
fn a_file_without_amd_code_gets_one_line() {
    let directory = tempfile::tempdir().unwrap();
    let fifo = directory.path().join("fifo");
    Run::new("mkfifo").arg(&fifo).finish().assert_success();
    for path in [directory.path(), &fifo, Path::new("/dev/zero")] {
        assert_refused(&inspect(path, "text"), "not a regular file");
    }
    assert_refused(&inspect(&directory.path().join("a\nb"), "json"), r"a\x0ab: No such file");
    assert_refused(&inspect_bytes(b"", "text"), "the file is empty");
    assert_refused(&inspect_bytes(b"#!/bin/sh\necho hello\n", "text"), "give a HIP program");
    let program = fs::read("/bin/sh").unwrap();
    assert_refused(&inspect_bytes(&program, "text"), "no AMD GPU code");
    let with_cuda = edited(program, b".eh_frame_hdr\0", b".nv_fatbin\0\0\0\0");
    assert_refused(&inspect_bytes(&with_cuda, "text"), "NVIDIA's driver describes");
}
