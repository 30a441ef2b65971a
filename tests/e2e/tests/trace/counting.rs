//! The numbers and names in the report.

use serde_json::json;

use crate::workdir::{Workdir, kernels, untimed};

#[e2e::test(root)]
fn calls_from_eight_threads_are_counted_exactly_by_either_kind_of_probe() {
    for options in ["", "--perf-events "] {
        let workdir = Workdir::new();
        workdir.trace(&format!("{options}-- ./workload threads"));
        let process = workdir.process();
        assert_eq!(process["launches"], 16_000);
        assert_eq!(kernels(&process), [("tick()", 16_000)]);
        assert_eq!(process["calls"]["cuMemFree_v2"]["count"], 800);
        assert_eq!(process["calls"]["cuMemAlloc_v2"]["bytes"], 800 * 4096);
        assert_eq!(process["memory"]["device"]["live_bytes"], 0);
        assert_eq!((&process["verdict"], &process["exited"]), (&json!("ok"), &json!(true)));
    }
}

#[e2e::test(root)]
fn memory_follows_failures_pitches_and_frees_from_another_thread() {
    let workdir = Workdir::new();
    let pitch: u64 = workdir.trace("-- ./workload memory").stdout.parse().unwrap();
    let process = workdir.process();
    let usage = |count, live, peak: u64| {
        let left = u64::from(live != 0);
        json!({"allocations": count, "live_allocations": left, "live_bytes": live, "peak_bytes": peak})
    };
    let expected = json!({
        "device": usage(2, 1000, 1000 + pitch * 30),
        "managed": usage(1, 0, 1 << 20),
        "pinned": usage(2, 500, 500 + 8192),
    });
    assert_eq!(process["memory"], expected);
    let allocs = json!({
        "count": 2, "bytes": 1000, "errors": 1, "errors_watched": true, "error_codes": {"2": 1},
    });
    assert_eq!(untimed(&process)["cuMemAlloc_v2"], allocs);
    assert_eq!(process["calls"]["cuMemFree_v2"]["error_codes"], json!({"1": 1}));
}

#[e2e::test(root)]
fn copies_of_every_shape_are_summed_by_direction() {
    let workdir = Workdir::new();
    workdir.trace("-- ./workload copies");
    let process = workdir.process();
    let expected = json!({
        "host_to_device": 111, "device_to_host": 22, "device_to_device": 303,
        "host_to_host": 0, "unknown": 0,
    });
    assert_eq!(process["copied_bytes"], expected);
    assert_eq!(process["calls"]["cuMemsetD32_v2"]["bytes"], 44);
    assert_eq!(process["calls"]["cuMemsetD2D8_v2"]["bytes"], 63);
}

#[e2e::test(root)]
fn a_reset_or_an_exec_releases_what_was_allocated() {
    let workdir = Workdir::new();
    workdir.trace("-- ./workload reset");
    let device =
        json!({"allocations": 2, "live_allocations": 1, "live_bytes": 30, "peak_bytes": 1000});
    assert_eq!(workdir.process()["memory"]["device"], device);

    workdir.trace("-- ./workload exec");
    let process = workdir.process();
    let device =
        json!({"allocations": 1, "live_allocations": 0, "live_bytes": 0, "peak_bytes": 1000});
    assert_eq!(process["memory"]["device"], device);
    assert_eq!(kernels(&process), [("tick()", 7)]);
}

#[e2e::test(root)]
fn names_survive_unloading_and_exit_and_stay_plain_text() {
    let workdir = Workdir::new();
    workdir.trace("-- ./workload names");
    let process = workdir.process();
    let (odd, long) = (r#"a"b\x0a\x1b[2J\xff"#, "k".repeat(10_000));
    let expected = [("first", 7), ("second", 6), ("add<float>(float*)", 5), (odd, 3), (&long, 2)];
    assert_eq!(kernels(&process), expected);
    assert_eq!(process["name"], r"x\x1b[H\x0a\xfe");

    let text = workdir.run(e2e::tracer()).args(["--", "./workload", "names"]).finish().stderr;
    assert!(text.contains(odd), "{text}");
    assert!(text.bytes().all(|byte| matches!(byte, b'\n' | b' '..=b'~')), "{text:?}");
}

#[e2e::test(root)]
fn launch_failures_are_counted_on_request_and_otherwise_marked_unwatched() {
    let workdir = Workdir::new();
    for (options, errors, watched) in [("", 0, false), ("--launch-errors ", 1, true)] {
        workdir.trace(&format!("{options}-- ./workload failed_launch"));
        let process = workdir.process();
        let calls = &process["calls"]["cuLaunchKernel"];
        assert_eq!(calls["errors"], errors);
        assert_eq!(calls["errors_watched"], watched);
        assert_eq!(kernels(&process), [("tick()", 2), ("?", 1)]);
    }
}

#[e2e::test(root)]
fn without_return_probes_calls_are_counted_and_results_are_reported_as_missed() {
    let workdir = Workdir::new();
    workdir.trace("--no-returns -- ./workload managed");
    let process = workdir.process();
    assert_eq!(process["calls"]["cuMemAllocManaged"]["count"], 1);
    assert_eq!(kernels(&process), [("tick()", 10)]);
    assert_eq!(process["missed"]["returns"], true);
    assert_eq!(process["verdict"], "advise");
}

#[e2e::test(root)]
fn a_process_with_a_seccomp_filter_survives() {
    let workdir = Workdir::new();
    workdir.trace("-- ./workload seccomp");
    assert_eq!(workdir.process()["calls"]["cuMemAlloc_v2"]["count"], 1);
}

#[e2e::test(root)]
fn managed_memory_gets_advice_unless_it_is_prefetched_or_under_the_agent() {
    let workdir = Workdir::new();
    workdir.trace("-- ./workload managed");
    let process = workdir.process();
    assert_eq!(process["verdict"], "advise");
    assert_eq!(process["command"], "utpx-trace run --mode ADVISE -- ./workload managed");

    workdir.trace("-- ./workload managed prefetch");
    assert_eq!(workdir.process()["verdict"], "ok");

    let run = workdir.tracer().env("UTPX_AGENT", e2e::agent()).arg("--").arg(e2e::tracer());
    run.args(["run", "./workload", "managed"]).finish().assert_success();
    let mirrored = workdir.process();
    assert_eq!((&mirrored["agent"], &mirrored["verdict"]), (&json!(true), &json!("ok")));
    assert_eq!(untimed(&mirrored), untimed(&process), "the agent's own calls are left out");
}
