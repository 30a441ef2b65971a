//! HIP programs, on each real runtime over the simulator.

use std::path::PathBuf;

use e2e::{Hip, HipProgram, Outcome, Run, Runtime};
use serde_json::{Value, json};

use crate::workdir::{kernels, launch};

const BUMP: &str = "bump(int*)";

fn workload(hip: &Hip) -> PathBuf {
    hip.compile("trace/hip_workload.hip")
}

fn companion(hip: &Hip, name: &str) -> PathBuf {
    HipProgram::companion(hip, name).unwrap().build().unwrap()
}

/// The tracer, with its report on stderr.
fn tracer(hip: &Hip) -> Run {
    let run = hip.run(e2e::tracer()).args(["--format", "json"]).env("E2E_NO_AGENT", "1");
    run.with(|command| _ = command.env_remove("SUDO_UID"))
}

fn trace(hip: &Hip, part: &str) -> Run {
    tracer(hip).arg("--").arg(workload(hip)).arg(part)
}

#[track_caller]
fn only_process(report: &str) -> Value {
    let start = report.find("{\n").unwrap_or_else(|| panic!("no report in {report}"));
    let report: Value = serde_json::from_str(&report[start..]).unwrap();
    let [process] = report["processes"].as_array().unwrap().as_slice() else {
        panic!("{report:#}")
    };
    process.clone()
}

#[track_caller]
fn process(outcome: &Outcome) -> Value {
    only_process(&outcome.assert_success().stderr)
}

/// Each function's calls, bytes and failures.
fn calls(process: &Value) -> Value {
    let rows = process["calls"].as_object().unwrap().iter();
    rows.map(|(name, it)| (name, json!([it["count"], it["bytes"], it["errors"]]))).collect()
}

#[e2e::test(root, hip)]
fn calls_and_bytes_are_exact_and_counted_once(hip: &Hip) {
    let outcome = trace(hip, "memory").finish();
    let process = process(&outcome);
    let volume = outcome.stdout.trim().parse::<u64>().unwrap() * 5 * 3;
    let expected = json!({
        "hipMalloc": [3, 16384, 1], "hipMalloc3D": [1, volume, 0], "hipFree": [1, 0, 0],
        "hipMemcpy": [2, 3, 0], "hipMemcpyPeer": [1, 4, 0], "hipMemcpy2D": [1, 24, 0],
        "hipMemset": [1, 100, 0], "hipMemset3D": [1, 0, 0], "hipDeviceReset": [1, 0, 0],
    });
    assert_eq!(calls(&process), expected);
    let copied = json!({
        "host_to_device": 1, "device_to_host": 26, "device_to_device": 4, "host_to_host": 0,
        "unknown": 0,
    });
    assert_eq!(process["copied_bytes"], copied);
    let device = json!({"allocations": 3, "live_allocations": 0, "live_bytes": 0, "peak_bytes": 16384 + volume});
    assert_eq!(process["memory"]["device"], device);
    assert_eq!(process["missed"]["unmeasured_calls"], 1);
    assert_eq!((&process["vendors"], &process["verdict"]), (&json!(["hip"]), &json!("ok")));
}

#[e2e::test(root, hip)]
fn a_launch_s_dimensions_are_exact_in_each_of_their_forms(hip: &Hip) {
    let run = tracer(hip).args(["--events", "launch", "--"]).arg(workload(hip)).arg("shapes");
    let outcome = run.arg(companion(hip, "pointer_first.hsaco")).finish();
    let events = crate::events::events(&outcome.assert_success().stderr);
    let shape =
        |event: &Value| json!(["grid", "block", "shared"].map(|it| &event["arguments"][it]));
    let expected = json!([[7, 3, 2], [64, 2, 1], 48]);
    assert_eq!(events.iter().map(shape).collect::<Vec<_>>(), [&expected; 3].map(Value::clone));
}

#[e2e::test(root, hip)]
fn kernels_keep_their_names_while_other_code_is_unloaded(hip: &Hip) {
    let files = ["pointer_first.hsaco", "put_first.so"].map(|name| companion(hip, name));
    let process = process(&trace(hip, "kernels").args(files).finish());
    let by_alias = u64::from(hip.runtime() != Runtime::Rocm5);
    let in_library = "put((anonymous namespace)::Product)";
    // The last is `hipLaunchByPtr`, whose kernel the API table does not describe.
    assert_eq!(kernels(&process), [(BUMP, 9 + by_alias), ("put", 2), (in_library, 1), ("?", 1)]);
    assert_eq!(process["calls"]["hipModuleLaunchKernel"]["count"], 1 + by_alias);
    assert_eq!(calls(&process)["hipModuleLoad"], json!([1, 0, 0]));
}

#[e2e::test(root, hip)]
fn registration_loses_no_name_and_is_not_reported(hip: &Hip) {
    let crowd = process(&trace(hip, "crowd").arg(companion(hip, "pointer_first.hsaco")).finish());
    assert_eq!(crowd["missed"]["dropped_events"], 0);
    assert_eq!(kernels(&crowd), [("put", 1)]);
    assert_eq!(process(&trace(hip, "idle").finish())["calls"], json!({}));
}

#[e2e::test(root, hip)]
fn the_verdict_follows_the_gpu_and_the_process_s_own_xnack(hip: &Hip) {
    let with_verdict = |run: Run, verdict: &str, phrase: &str| {
        let process = process(&run.finish());
        let reason = process["evidence"][1].as_str().unwrap_or_default();
        assert!(process["verdict"] == verdict && reason.contains(phrase), "{process:#}");
        process
    };
    let discrete = with_verdict(trace(hip, "managed"), "mirror", "gfx90a is a discrete GPU");
    let command = format!("utpx-trace run -- {} managed", workload(hip).display());
    assert_eq!(discrete["command"], command);
    assert_eq!(discrete["findings"][0]["kind"], "managed_on_host");
    assert_eq!(discrete["memory_by_device"][0]["device"], 0);

    let with_xnack = tracer(hip).args(["--", "env", "HSA_XNACK=1"]).arg(workload(hip));
    with_verdict(with_xnack.arg("managed"), "ok", "XNACK is on");
    with_verdict(trace(hip, "managed").env("GPU_SIM_APU", "1"), "ok", "is an APU");
}

#[e2e::test(root, hip)]
fn the_agents_own_calls_are_left_out(hip: &Hip) {
    let run = tracer(hip).env("UTPX_AGENT", e2e::agent()).arg("--").arg(e2e::tracer());
    let outcome = run.arg("run").arg(workload(hip)).arg("managed").finish();
    let process = process(&outcome);
    assert_eq!(outcome.agent.get("mirrored"), 1);
    let expected = json!({
        "hipMallocManaged": [1, 1 << 20, 0], "hipLaunchKernel": [10, 0, 0],
        "hipDeviceSynchronize": [1, 0, 0], "hipFree": [1, 0, 0],
    });
    assert_eq!((calls(&process), kernels(&process)), (expected, vec![(BUMP, 10)]));
    assert_eq!((&process["agent"], &process["verdict"]), (&json!(true), &json!("ok")));
}

#[e2e::test(root, hip)]
fn a_late_attach_names_kernels_from_symbols_and_is_not_ok(hip: &Hip) {
    let mut target = hip.run(workload(hip)).arg("serve").spawn();
    target.wait_for("ready");
    launch(&mut target, 2);
    let mut tracer = tracer(hip).arg("--pid").arg(target.pid().to_string()).spawn();
    tracer.wait_for("tracing pid");
    target.send_line("7");
    target.finish().assert_success();

    let process = only_process(&tracer.finish().assert_success().stdout);
    assert_eq!((kernels(&process), &process["verdict"]), (vec![(BUMP, 7)], &json!("unknown")));
}
