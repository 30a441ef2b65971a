use serde_json::{Value, json};

use super::*;
use crate::model::{Calls, CopiedBytes, Kernel, Missed, Usage};
use crate::verdict::Verdict;

fn report() -> Report {
    let error_codes = [(2, 1)].into();
    let allocs = Calls { count: 3, bytes: 2048, errors: 1, errors_watched: true, error_codes };
    let launches = Calls { count: 5, ..Calls::default() };
    let add = Kernel { name: Some("add()".into()), symbol: Some("_Z3addv".into()), launches: 4 };
    let mut totals = Totals {
        calls: [("cuMemAlloc_v2", allocs), ("cuLaunchKernel", launches)].into(),
        copied_bytes: CopiedBytes { host_to_device: 10, ..CopiedBytes::default() },
        launches: 5,
        kernels: vec![add, Kernel { name: None, symbol: None, launches: 1 }],
        missed: Missed { late_attach: true, dropped_events: 6, ..Missed::default() },
        ..Totals::default()
    };
    totals.memory.device = Usage { allocations: 2, live_bytes: 1024, peak_bytes: 2048 };
    let (evidence, command) = (vec!["why".into()], Some("what".into()));
    let judgement = Judgement { verdict: Verdict::Unknown, evidence, command };
    let name = "app".into();
    Report {
        schema: SCHEMA,
        duration_seconds: 1.5,
        missed: TraceMissed { dropped_notices: 7, ..TraceMissed::default() },
        processes: vec![ProcessReport {
            pid: 42,
            name,
            exited: true,
            agent: false,
            vendors: vec!["cuda"],
            totals,
            judgement,
        }],
    }
}

fn render(report: &Report, format: Format) -> String {
    let mut out = Vec::new();
    write(report, format, &mut out).unwrap();
    String::from_utf8(out).unwrap()
}

/// Others depend on this form. Add to it, but change nothing without a new schema number.
#[test]
fn the_json_keeps_its_form() {
    let unused = json!({"allocations": 0, "live_bytes": 0, "peak_bytes": 0});
    let process = json!({
        "pid": 42, "name": "app", "exited": true, "agent": false, "vendors": ["cuda"],
        "calls": {
            "cuLaunchKernel":
                {"count": 5, "bytes": 0, "errors": 0, "errors_watched": false, "error_codes": {}},
            "cuMemAlloc_v2": {
                "count": 3, "bytes": 2048, "errors": 1, "errors_watched": true,
                "error_codes": {"2": 1},
            },
        },
        "memory": {
            "device": {"allocations": 2, "live_bytes": 1024, "peak_bytes": 2048},
            "managed": unused, "pinned": unused,
        },
        "copied_bytes": {
            "host_to_device": 10, "device_to_host": 0, "device_to_device": 0, "host_to_host": 0,
            "unknown": 0,
        },
        "launches": 5, "graph_launches": 0,
        "kernels": [
            {"name": "add()", "symbol": "_Z3addv", "launches": 4},
            {"name": null, "symbol": null, "launches": 1},
        ],
        "missed": {
            "late_attach": true, "unprobed_library": false, "returns": false, "dropped_events": 6,
            "dropped_updates": 0, "unmeasured_calls": 0, "early_releases": 0,
        },
        "verdict": "unknown", "evidence": ["why"], "command": "what",
    });
    let expected = json!({
        "schema": 1,
        "duration_seconds": 1.5,
        "missed": {"dropped_notices": 7, "foreign_calls": 0, "overflow_calls": 0},
        "processes": [process],
    });
    assert_eq!(serde_json::from_str::<Value>(&render(&report(), Format::Json)).unwrap(), expected);
}

#[test]
fn the_text_shows_every_total_and_what_was_missed() {
    let expected = "\
utpx-trace: 1 process used a GPU library in 1.5 s
missed: 7 notices of forks, exits and loads; a process may be absent

pid 42 (app), exited

  function            calls       bytes  failures
  cuLaunchKernel          5           -  not watched
  cuMemAlloc_v2           3     2.0 KiB  1 with code 2

  memory   allocations        live        peak
  device             2     1.0 KiB     2.0 KiB

  copied                   bytes
  host to device            10 B

    launches  kernel
           4  add()
           1  (name unknown)
           5  in all

  missed: all that happened before the probes were in; totals are partial
  missed: 6 events (the buffer was full); memory and copies are inexact
  verdict: unknown
    - why
    run: what
";
    assert_eq!(render(&report(), Format::Text), expected);
}

#[test]
fn the_text_shows_a_mangled_function_by_its_name() {
    let mut report = report();
    let calls = Calls { count: 5, ..Calls::default() };
    report.processes[0].totals.calls = [("_Z9hipLaunchP12ihipStream_t", calls)].into();
    let text = render(&report, Format::Text);
    assert!(text.contains("\n  hipLaunch (C++)          5 "), "{text}");
}

#[test]
fn the_text_cuts_long_names_and_long_lists() {
    let mut report = report();
    let kernel = |_| Kernel { name: Some("é".repeat(5000)), symbol: None, launches: 2 };
    report.processes[0].totals.kernels = (0..23).map(kernel).collect();
    let text = render(&report, Format::Text);
    assert_eq!(text.matches(&format!("2  {}...\n", "é".repeat(160))).count(), 20);
    assert!(text.contains("6  (3 more; --format json lists all)\n"));
}
