//! Libraries that are loaded late, from places that the tracer cannot foresee.

use serde_json::json;

use crate::bench::{Bench, STAND_IN, kernels, launches};

#[test]
fn every_call_after_a_dlopen_by_path_is_counted_once() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::with_stand_in();
    bench.tracer().args(["--", "./loader"]).arg(bench.path(STAND_IN)).finish().assert_success();
    let process = bench.process();
    let calls = process["calls"].as_object().unwrap().iter();
    let calls: Vec<_> = calls.map(|(name, c)| json!([name, c["count"], c["bytes"]])).collect();
    let batch_bytes: u64 = (0..1300).sum();
    let expected = json!([
        ["cuLaunchKernel", 1, 0],
        ["cuMemAlloc_v2", 1, 4096],
        ["cuMemcpyBatchAsync_v2", 1, batch_bytes],
        ["cuMemcpyHtoDAsync_v2", 1, 1000],
        ["cuMemcpyHtoD_v2", 1, 7],
        ["cuStreamSynchronize", 1, 0],
    ]);
    assert_eq!(json!(calls), expected);
    assert_eq!(process["copied_bytes"]["device_to_host"], batch_bytes);
    assert_eq!(kernels(&process), [("unseen()", 1)]);
    assert_eq!(process["verdict"], "ok");
}

#[test]
fn a_library_that_a_script_unpacks_and_deletes_is_traced() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::new();
    let script = "mkdir env && cp libcuda.so.1 env && \
                  env -i LD_LIBRARY_PATH=env ./workload launches 9 && rm -r env";
    bench.trace_script(script).finish().assert_success();
    assert_eq!(launches(&bench.report()), [9]);
}

#[test]
fn a_library_that_is_rewritten_in_place_is_probed_afresh() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::with_stand_in();
    let script = format!(
        "./workload launches 5 && cat '{STAND_IN}' > libcuda.so.1 && ./loader ./libcuda.so.1"
    );
    bench.trace_script(&script).finish().assert_success();
    assert_eq!(launches(&bench.report()), [5, 1]);
}

#[test]
fn files_that_only_have_a_librarys_name_hold_nothing_up() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::new();
    let script = "echo text > libcuda.so.7 && cat libcuda.so.7 && mkfifo libcuda.so.8 && \
                  { echo pipe > libcuda.so.8 & cat libcuda.so.8; }";
    assert_eq!(bench.trace_script(script).finish().assert_success().stdout, "text\npipe\n");
    assert_eq!(launches(&bench.report()), [0; 0]);
}

#[test]
fn without_the_hold_a_foreseen_library_is_exact_and_another_is_marked_late() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::with_stand_in();
    let script = format!("./workload launches 5 && ./loader './{STAND_IN}'");
    bench.tracer().args(["--no-hold", "--", "sh", "-c", &script]).finish().assert_success();
    let [foreseen, other] = bench.report().try_into().unwrap();
    assert_eq!((&foreseen["launches"], &foreseen["verdict"]), (&json!(5), &json!("ok")));
    assert_eq!(other["missed"]["late_attach"], true);
    assert_eq!(other["verdict"], "unknown");
}

#[test]
fn a_library_that_cannot_be_probed_is_named_and_the_verdict_is_unknown() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::new();
    let script = "echo '.data; .globl cuLaunch; .type cuLaunch, @function; cuLaunch: ret' | \
                  cc -shared -Wa,--noexecstack -xassembler - -o libcuda.so.3 && \
                  LD_PRELOAD=./libcuda.so.3 sleep 0.1";
    let outcome = bench.trace_script(script).finish();
    assert!(outcome.assert_success().stderr.contains("libcuda.so.3: cuLaunch lies outside"));
    let process = bench.process();
    assert_eq!(process["missed"]["unprobed_library"], true);
    assert_eq!(process["verdict"], "unknown");
}

#[test]
fn without_the_hold_launches_right_after_the_exec_count_for_the_verdict() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::new();
    bench.trace("--no-hold -- ./workload managed");
    assert_eq!(bench.process()["verdict"], "advise");
}

#[test]
fn the_hold_leaves_no_file_open_to_stand_in_the_way_of_a_lease() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::new();
    bench.trace("-- ./workload leases");
}

#[test]
fn a_probed_library_that_is_overwritten_loses_its_probes_before_a_bystander_loads_it() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::with_stand_in();
    let mut tracer = bench.trace_script("echo started; read line").spawn();
    tracer.wait_for("started");
    let is_held = || {
        let entries = std::fs::read_dir(format!("/proc/{}/fd", tracer.pid())).unwrap().flatten();
        entries
            .filter_map(|it| std::fs::read_link(it.path()).ok())
            .any(|it| it == bench.path("libcuda.so.1"))
    };
    assert!(is_held());
    bench.run("cp").args([STAND_IN, "libcuda.so.1"]).finish().assert_success();
    e2e::eventually(|| !is_held());
}

#[test]
fn a_time_namespace_changes_nothing() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::new();
    for shift in ["-5", "5000"] {
        let unshare = bench
            .run("unshare")
            .args(["--time", "--monotonic", shift, "--fork"])
            .arg(e2e::tracer());
        unshare
            .args("-f json -o report.json -- ./workload reset".split(' '))
            .finish()
            .assert_success();
        let process = bench.process();
        assert_eq!(
            [&process["memory"]["device"]["live_bytes"], &process["verdict"]],
            [&json!(30), &json!("ok")]
        );
    }
}
