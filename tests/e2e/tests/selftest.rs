//! `utpx-trace selftest` passes on a sound GPU, and reports each way in which one can fail.

use std::path::Path;
use std::time::{Duration, Instant};

use e2e::{Hip, Outcome, Program, Run, or_fail, scaled_timeout};
use serde_json::Value;

e2e::main!();

const MIRRORS: [&str; 4] =
    ["same/userfaultfd", "same/mprotect", "rewrite/userfaultfd", "rewrite/mprotect"];

/// A small device keeps the triad short.
fn selftest(run: Run, vendor: &str, limit: Duration) -> Run {
    run.beside(&e2e::agent())
        .args(["selftest", "--vendor", vendor, "--time-limit", &limit.as_secs().to_string()])
        .env("UTPX_AGENT", "libutpx.so")
        .env("GPU_SIM_MEMORY_MIB", "256")
}

fn ample() -> Duration {
    scaled_timeout(Duration::from_secs(55))
}

fn on_cuda(limit: Duration) -> Run {
    selftest(Run::unprivileged(&e2e::tracer()), "nvidia", limit)
}

fn on_faulty_driver(limit: Duration) -> Run {
    let library = or_fail(Program::new("selftest/faulty_driver.c").library().build());
    let name = Path::new(".").join(library.file_name().unwrap());
    on_cuda(limit).beside(&library).env("LD_PRELOAD", name)
}

struct Report {
    outcome: Outcome,
    json: Value,
}

impl Report {
    #[track_caller]
    fn of(run: Run, status: i32) -> Self {
        let outcome = run.args(["--format", "json"]).finish();
        assert_eq!(outcome.status.code(), Some(status), "{outcome}");
        let json: Value = serde_json::from_str(&outcome.stdout).unwrap();
        assert_eq!(json["passed"], status == 0, "{outcome}");
        Self { outcome, json }
    }

    fn checks(&self) -> &[Value] {
        self.json["gpus"][0]["checks"].as_array().unwrap()
    }

    #[track_caller]
    fn expect(&self, name: &str, setup: &str, state: &str, why: &str) -> &Value {
        let check = self.checks().iter().find(|it| it["name"] == name && it["setup"] == setup);
        let check = check.unwrap_or_else(|| panic!("no {name} in {setup}: {}", self.outcome));
        let says_why = check["why"].as_str().unwrap_or_default().contains(why);
        assert!(check["state"] == state && says_why, "{check}");
        check
    }
}

#[e2e::test]
fn it_passes_on_cuda_and_allocates_no_managed_memory_whatever_the_inherited_settings() {
    let run = on_cuda(ample()).env("UTPX_MODE", "ADVISE").env("UTPX_FALLBACK", "native");
    let report = Report::of(run, 0);
    assert_eq!(report.outcome.simulator.get("managed_allocations"), 0);
    assert_eq!(report.outcome.simulator.get("illegal_accesses"), 0);
    assert!(report.json["machine"]["ignored"].to_string().contains("UTPX_FALLBACK"));
    for setup in MIRRORS {
        let check = report.expect("write, kernel, read", setup, "ok", "");
        assert_eq!(check["counters"]["rewritten"] == 0, setup.starts_with("same"), "{check}");
        report.expect("host function", setup, "ok", "");
    }
    report.expect("pointer in pinned", MIRRORS[0], "ok", "");
    report.expect("pointer in pinned", MIRRORS[2], "skipped", "would fault");
    report.expect("triad", "HOST", "ok", "");
    assert!(report.json["gpus"][0]["speedup"].as_f64() > Some(0.0));
}

#[e2e::test(hip)]
fn it_passes_on_amd_against_the_runtime_s_own_managed_memory(hip: &Hip) {
    // An inherited agent must not get into the "before".
    let run = selftest(hip.run_tracer_on_runtime().preloaded(), "amd", ample());
    let outcome = run.env("HSA_ENABLE_SDMA", "1").finish();
    let text = &outcome.assert_success().stdout;
    let expected =
        ["gfx90a", "HSA_ENABLE_SDMA=1", "SVM: ", "mean nothing", "GB/s (no agent", "after/before"];
    assert!(expected.iter().all(|words| text.contains(words)), "{outcome}");
    assert_eq!(text.contains("limited"), hip.addressings() == ["rewrite"], "{text}");
    assert!(
        text.lines().last().unwrap().starts_with("PASSED") && !text.contains("/tmp/"),
        "{text}"
    );
}

#[e2e::test]
fn a_wrong_value_and_a_crash_are_reported_and_the_other_cases_still_run() {
    let run = on_faulty_driver(ample()).env("WRONG_IN", "cuMemsetD8_v2");
    let report = Report::of(run.env("CRASH_IN", "cuStreamWaitEvent"), 1);
    for setup in MIRRORS {
        report.expect("partial memsets", setup, "failed", "wrong value after a memset: word 500");
        let crash = report.expect("streams", setup, "failed", "died of SIGABRT");
        assert_eq!(crash["messages"][0], r"\x1b[2Jgiving up in .../libdriver.so");
        report.expect("free and reuse", setup, "ok", "");
        report.expect("threads", setup, "ok", "");
    }
}

#[e2e::test]
fn hangs_are_reported_within_the_time_limit() {
    let limit = scaled_timeout(Duration::from_secs(9));
    let run = on_faulty_driver(limit).env("HANG_IN", "cuMemGetInfo");
    let start = Instant::now();
    let report = Report::of(run, 1);
    assert!(start.elapsed() < limit, "{}", report.outcome);
    report.expect("start-up", MIRRORS[0], "failed", "it hung, and was killed after");
    report.expect("host function", "HOST", "not_run", "--time-limit");
}

#[e2e::test]
fn a_driver_that_hangs_as_it_starts_is_a_failure_and_not_a_missing_gpu() {
    let outcome = on_faulty_driver(Duration::from_secs(3)).env("HANG_IN", "cuInit").finish();
    assert_eq!(outcome.status.code(), Some(1), "{outcome}");
    assert!(outcome.stdout.contains("FAILED: it hung") && outcome.stdout.contains("in: device"));
}

/// As an ordinary user, with a `/dev` that has only what `setup` makes.
fn without_devices(setup: &str) -> Outcome {
    let script = format!(
        "mount -t tmpfs none /dev && {setup} && unset LD_LIBRARY_PATH && \
         exec setpriv --reuid 65534 --regid 65534 --clear-groups ./utpx-trace selftest"
    );
    let run = Run::new("unshare").args(["--mount", "sh", "-c", &script]);
    let outcome = run.beside(&e2e::tracer()).beside(&e2e::agent()).finish();
    assert_eq!(outcome.status.code(), Some(1), "{outcome}");
    outcome
}

#[e2e::test(root)]
fn a_machine_with_no_usable_gpu_is_told_what_it_lacks() {
    let text = without_devices("true").stdout;
    let expected = ["there is no /dev/kfd", "NVIDIA: no GPU to test", "FAILED: there is no GPU"];
    assert!(expected.iter().all(|words| text.contains(words)), "{text}");
    let text = without_devices("touch /dev/kfd && chmod 660 /dev/kfd").stdout;
    assert!(text.contains("no permission to open /dev/kfd; join its group"), "{text}");
}

#[e2e::test]
fn a_worker_without_the_agent_allocates_nothing_on_nvidia() {
    // The shell is the worker's parent. The guard comes before the image is looked at.
    let script = r#"task='{"Run":{"image":[0],"cases":["start-up"]}}'
        echo "{\"parent\":$$,\"vendor\":\"nvidia\",\"has_agent\":false,\"task\":$task}" >request
        "$0" selftest-worker <request; exit"#;
    let outcome = Run::new("sh").args(["-c", script]).arg(e2e::tracer()).finish();
    assert!(
        !outcome.status.success() && outcome.stderr.contains("nothing was allocated"),
        "{outcome}"
    );
    assert_eq!(outcome.simulator.get("managed_allocations"), 0);
}
