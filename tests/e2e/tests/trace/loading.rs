//! Libraries that are loaded late, from paths that the tracer cannot predict.

use serde_json::json;

use crate::workdir::{FAKE_DRIVER, Workdir, kernels, launches};

#[e2e::test(root)]
fn every_call_after_a_dlopen_by_path_is_counted_once() {
    let workdir = Workdir::with_fake_driver();
    workdir
        .tracer()
        .args(["--", "./loader"])
        .arg(workdir.path(FAKE_DRIVER))
        .finish()
        .assert_success();
    let process = workdir.process();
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

#[e2e::test(root)]
fn a_library_that_a_script_unpacks_and_deletes_is_traced() {
    let workdir = Workdir::new();
    let script = "mkdir env && cp libcuda.so.1 env && \
                  env -i LD_LIBRARY_PATH=env ./workload launches 9 && rm -r env";
    workdir.trace_script(script).finish().assert_success();
    assert_eq!(launches(&workdir.report()), [9]);
}

#[e2e::test(root)]
fn a_library_that_is_rewritten_in_place_is_probed_afresh() {
    let workdir = Workdir::with_fake_driver();
    let script = format!(
        "./workload launches 5 && cat '{FAKE_DRIVER}' > libcuda.so.1 && ./loader ./libcuda.so.1"
    );
    workdir.trace_script(&script).finish().assert_success();
    assert_eq!(launches(&workdir.report()), [5, 1]);
}

#[e2e::test(root)]
fn files_that_only_have_a_librarys_name_block_nothing() {
    let workdir = Workdir::new();
    let script = "echo text > libcuda.so.7 && cat libcuda.so.7 && mkfifo libcuda.so.8 && \
                  { echo pipe > libcuda.so.8 & cat libcuda.so.8; }";
    assert_eq!(workdir.trace_script(script).finish().assert_success().stdout, "text\npipe\n");
    assert_eq!(launches(&workdir.report()), [0; 0]);
}

#[e2e::test(root)]
fn without_open_interception_a_known_library_is_exact_and_another_is_marked_late() {
    let workdir = Workdir::with_fake_driver();
    let script = format!("./workload launches 5 && ./loader './{FAKE_DRIVER}'");
    workdir.tracer().args(["--no-hold", "--", "sh", "-c", &script]).finish().assert_success();
    let [known, other] = workdir.report().try_into().unwrap();
    assert_eq!((&known["launches"], &known["verdict"]), (&json!(5), &json!("ok")));
    assert_eq!(other["missed"]["late_attach"], true);
    assert_eq!(other["verdict"], "unknown");
}

#[e2e::test(root)]
fn a_library_that_cannot_be_probed_is_named_and_the_verdict_is_unknown() {
    let workdir = Workdir::new();
    let script = "echo '.data; .globl cuLaunch; .type cuLaunch, @function; cuLaunch: ret' | \
                  cc -shared -Wa,--noexecstack -xassembler - -o libcuda.so.3 && \
                  LD_PRELOAD=./libcuda.so.3 sleep 0.1";
    let outcome = workdir.trace_script(script).finish();
    assert!(outcome.assert_success().stderr.contains("libcuda.so.3: cuLaunch lies outside"));
    let process = workdir.process();
    assert_eq!(process["missed"]["unprobed_library"], true);
    assert_eq!(process["verdict"], "unknown");
}

#[e2e::test(root)]
fn without_open_interception_launches_right_after_the_exec_count_for_the_verdict() {
    let workdir = Workdir::new();
    workdir.trace("--no-hold -- ./workload managed");
    assert_eq!(workdir.process()["verdict"], "advise");
}

#[e2e::test(root)]
fn open_interception_leaves_no_descriptor_that_would_block_a_lease() {
    let workdir = Workdir::new();
    workdir.trace("-- ./workload leases");
}

#[e2e::test(root)]
fn a_probed_library_that_is_overwritten_loses_its_probes_before_a_bystander_loads_it() {
    let workdir = Workdir::with_fake_driver();
    let mut tracer = workdir.trace_script("echo started; read line").spawn();
    tracer.wait_for("started");
    let is_open = || {
        let entries = std::fs::read_dir(format!("/proc/{}/fd", tracer.pid())).unwrap().flatten();
        entries
            .filter_map(|it| std::fs::read_link(it.path()).ok())
            .any(|it| it == workdir.path("libcuda.so.1"))
    };
    assert!(is_open());
    workdir.run("cp").args([FAKE_DRIVER, "libcuda.so.1"]).finish().assert_success();
    e2e::eventually(|| !is_open());
}

#[e2e::test(root)]
fn a_time_namespace_changes_nothing() {
    let workdir = Workdir::new();
    for shift in ["-5", "5000"] {
        let unshare = workdir
            .run("unshare")
            .args(["--time", "--monotonic", shift, "--fork"])
            .arg(e2e::tracer());
        unshare
            .args("-f json -o report.json -- ./workload reset".split(' '))
            .finish()
            .assert_success();
        let process = workdir.process();
        assert_eq!(
            [&process["memory"]["device"]["live_bytes"], &process["verdict"]],
            [&json!(30), &json!("ok")]
        );
    }
}
