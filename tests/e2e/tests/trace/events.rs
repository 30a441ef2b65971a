//! `--events`, and counts under load.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::workdir::{FAKE_DRIVER, Workdir, kernels};

/// The lines of JSON that a trace printed.
pub fn events(text: &str) -> Vec<Value> {
    let lines = text.lines().filter(|line| line.starts_with("{\"at_seconds\""));
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[e2e::test(root)]
fn each_call_is_printed_with_its_arguments_its_result_and_its_duration() {
    let workdir = Workdir::new();
    let outcome =
        workdir.run(e2e::tracer()).args(["--events", "--", "./workload", "shapes"]).finish();
    let (stream, text) = (&outcome.assert_success().stdout, &outcome.stderr);
    let launch =
        format!(r#"(kernel="tick()", grid=7x3x2, block=64x2x1, shared=48, stream={stream}) = 0 <"#);
    let in_order = [
        "] cuDevicePrimaryCtxRetain(device=0) = 0, context=0x".to_owned(),
        r#"] cuModuleGetFunction(kernel="tick()") = 0, handle=0x"#.to_owned(),
        format!("] cuStreamCreate() = 0, handle={stream} <"),
        format!("] cuLaunchKernel{launch}"),
        format!("] cuLaunchKernelEx{launch}"),
        "] cuMemAlloc_v2(bytes=4096) = 0, address=0x".to_owned(),
        format!(", bytes=20, stream={stream}) = 0 <"),
        format!("] cuStreamSynchronize(handle={stream}) = 0 <"),
        "1) = 1 FAILED <".to_owned(),
        "0) = 0 <".to_owned(),
    ];
    let mut lines = text.lines();
    for part in in_order {
        let line = lines
            .find(|line| line.contains(&part))
            .unwrap_or_else(|| panic!("no {part} in {text}"));
        assert!(line.contains(" workload[") && line.ends_with("s>"), "{line}");
    }
}

#[e2e::test(root)]
fn a_filter_picks_kinds_and_json_has_a_line_for_each_call() {
    let workdir = Workdir::new();
    let events = events(&workdir.trace("--events launch,free -- ./workload shapes").stderr);
    let field = |name: &str| events.iter().map(|event| event[name].clone()).collect::<Value>();
    assert_eq!(field("kind"), json!(["launch", "launch", "free", "free"]));
    assert_eq!(field("status"), json!([0, 0, 1, 0]));
    assert_eq!(events[1]["arguments"]["grid"], json!([7, 3, 2]));
    assert!(events[0]["seconds"].as_f64().unwrap() > 0.0);
    assert_eq!(workdir.process()["calls"]["cuMemAlloc_v2"]["count"], 1);
}

#[e2e::test(root)]
fn without_return_probes_a_call_is_printed_without_a_result() {
    let events =
        events(&Workdir::new().trace("--no-returns --events alloc -- ./workload shapes").stderr);
    let [event] = &events[..] else { panic!("{events:?}") };
    assert_eq!((&event["arguments"], &event["status"]), (&json!({"bytes": 4096}), &Value::Null));
}

#[e2e::test(root)]
fn a_million_calls_from_each_of_eight_threads_are_counted_exactly() {
    let workdir = Workdir::with_fake_driver();
    let storm =
        workdir.tracer().args(["--", "./storm", &format!("./{FAKE_DRIVER}"), "8", "1000000"]);
    storm.finish().assert_success();
    let process = workdir.process();
    assert_eq!(process["calls"]["cuLaunchKernel"]["count"], 8_000_000);
    assert_eq!(kernels(&process), [("storm()", 8_000_000)]);
}

#[e2e::test(root)]
fn with_a_buffer_too_small_seen_and_dropped_calls_add_up_to_the_total() {
    let workdir = Workdir::with_fake_driver();
    let tracer = workdir.tracer().args(["--events", "--buffer", "64K", "--", "./storm"]);
    let outcome = tracer.args([&format!("./{FAKE_DRIVER}"), "8", "20000"]).finish();
    let (seen, process) =
        (events(&outcome.assert_success().stderr).len() as u64, workdir.process());
    let dropped = process["missed"]["dropped_calls"].as_u64().unwrap();
    assert!(seen != 0 && dropped != 0, "{seen} seen, {dropped} dropped");
    assert_eq!((seen + dropped, &process["launches"]), (160_000, &json!(160_000)));
}

#[e2e::test(root)]
fn killing_the_tracer_while_calls_await_their_return_probes_harms_none() {
    let workdir = Workdir::with_fake_driver();
    let mut storm = workdir
        .run(workdir.path("storm"))
        .args([&format!("./{FAKE_DRIVER}"), "8", "200000"])
        .spawn();
    storm.wait_for("ready");
    let options = ["--events", "--stacks", "all", "--record", "file", "--pid"];
    let mut tracer = workdir.tracer().args(options).arg(storm.pid().to_string()).spawn();
    tracer.wait_for("tracing pid");
    storm.send_line("");
    tracer.wait_for("storm()");
    tracer.signal(Signal::SIGKILL);
    assert!(storm.finish().assert_success().stdout.ends_with("closed\n"));
}

#[e2e::test(root)]
fn a_closed_pipe_ends_the_trace() {
    let workdir = Workdir::with_behaviours();
    let mut target = workdir.run(workdir.path("behaviours")).arg("busy").spawn();
    target.wait_for("ready");
    let script = format!(r#""$0" --events --pid {} | head -n 2"#, target.pid());
    let outcome = workdir.run("sh").args(["-c", &script]).arg(e2e::tracer()).finish();
    assert_eq!(outcome.assert_success().stdout.lines().count(), 2);
    assert!(!outcome.stderr.contains("cannot"), "{outcome}");
}

#[e2e::test(root)]
fn an_interrupt_ends_a_trace_whose_events_nobody_reads() {
    let workdir = Workdir::new();
    let (mut target, (_unread, pipe)) = (workdir.serve(), std::io::pipe().unwrap());
    let tracer = workdir.tracer().args(["--events", "--pid"]).arg(target.pid().to_string());
    let mut tracer = tracer.with(|command| _ = command.stdout(pipe)).spawn();
    tracer.wait_for("tracing pid");
    crate::workdir::launch(&mut target, 3000);
    tracer.signal(Signal::SIGTERM);
    tracer.finish().assert_success();
    assert_eq!(workdir.process()["launches"], 3000);
}

#[e2e::test(root)]
fn the_probes_log_a_dropped_event_only_on_request() {
    let workdir = Workdir::with_fake_driver();
    let stderr = |level: &str| {
        let tracer = workdir.tracer().env("UTPX_PROBE_LOG", level);
        let tracer =
            tracer.args(["--events", "--stacks", "all", "--buffer", "64K", "--", "./storm"]);
        let outcome = tracer.args([&format!("./{FAKE_DRIVER}"), "2", "2000"]).finish();
        assert_eq!(workdir.process()["launches"], 4000, "{}", outcome.assert_success().stderr);
        outcome.stderr
    };
    let logged = stderr("debug");
    assert!(logged.contains("utpx-trace: probe warn: pid "), "{logged}");
    assert!(logged.contains(": the ring buffer is full; dropped an event of "), "{logged}");
    assert!(logged.contains("sent less of the stack of cuLaunchKernel\n"), "{logged}");
    assert!(!stderr("").contains("utpx-trace: probe "));
    for words in [&["doctor"][..], &["--", "true"]] {
        let outcome = workdir.run(e2e::tracer()).env("UTPX_PROBE_LOG", "loud").args(words).finish();
        assert_eq!(outcome.status.code(), Some(2), "{outcome}");
        assert!(outcome.stderr.contains("UTPX_PROBE_LOG: unknown value"), "{outcome}");
    }
}
