//! `utpx-trace --pid`.

use std::fs;

use e2e::Running;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::bench::{Bench, kernels, launch};

fn attach(bench: &Bench, target: &Running, options: &[&str]) -> Running {
    let mut tracer =
        bench.tracer().arg("--pid").arg(target.pid().to_string()).args(options).spawn();
    tracer.wait_for("tracing pid");
    tracer
}

#[test]
fn an_interrupt_prints_what_the_target_alone_did_since_the_attach() {
    if e2e::needs_root() {
        return;
    }
    for options in [&[][..], &["--perf-events"]] {
        let bench = Bench::new();
        let (mut target, mut bystander) = (bench.serve(), bench.serve());
        launch(&mut target, 100);
        fs::remove_file(bench.path("libcuda.so.1")).unwrap();
        let tracer = attach(&bench, &target, options);
        launch(&mut target, 25);
        launch(&mut bystander, 1000);
        tracer.signal(Signal::SIGINT);
        tracer.finish().assert_success();

        let process = bench.process();
        assert_eq!((&process["pid"], &process["exited"]), (&json!(target.pid()), &json!(false)));
        assert_eq!(kernels(&process), [("tick()", 25)]);
        assert_eq!(process["calls"]["cuMemAlloc_v2"]["bytes"], 64);
        assert_eq!(process["verdict"], "unknown");
        let rerun = format!("sudo utpx-trace -- {} serve", bench.path("workload").display());
        assert_eq!(process["command"], rerun);
        launch(&mut target, 1);
        target.finish().assert_success();
    }
}

#[test]
fn a_duration_ends_the_trace_and_the_report_is_on_stdout() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::new();
    let target = bench.serve();
    let tracer = bench.run(e2e::tracer()).args(["--format", "json", "--duration", "200ms"]);
    let outcome = tracer.arg("--pid").arg(target.pid().to_string()).finish();
    let report: Value = serde_json::from_str(&outcome.assert_success().stdout).unwrap();
    assert!(report["duration_seconds"].as_f64().unwrap() >= 0.2);
    assert_eq!(report["processes"][0]["missed"]["late_attach"], true);
    assert_eq!(report["processes"][0]["calls"], json!({}));
}

#[test]
fn the_targets_exit_ends_the_trace() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::new();
    let mut target = bench.serve();
    let tracer = attach(&bench, &target, &[]);
    launch(&mut target, 6);
    target.finish().assert_success();
    tracer.finish().assert_success();
    let process = bench.process();
    assert_eq!((kernels(&process), &process["exited"]), (vec![("tick()", 6)], &json!(true)));
}

#[test]
fn killing_the_tracer_in_mid_run_does_not_harm_the_target() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::new();
    let mut target = bench.serve();
    let tracer = attach(&bench, &target, &["--launch-errors"]);
    launch(&mut target, 1);
    target.send_line("50000");
    tracer.signal(Signal::SIGKILL);
    assert!(target.finish().assert_success().stdout.ends_with("made 50000\n"));
}

#[test]
fn with_inject_the_agent_goes_in_once_the_verdict_calls_for_it_and_the_report_says_what_it_did() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::with_habits();
    let mut target = bench.run(bench.path("habits")).arg("stranded").spawn();
    target.wait_for("alone");
    let tracer = || {
        bench
            .tracer()
            .env("UTPX_AGENT", e2e::agent())
            .args(["--inject", "--pid"])
            .arg(target.pid().to_string())
    };
    let idle = tracer().args(["--duration", "100ms"]).finish();
    assert!(idle.assert_success().stderr.contains("was not injected"), "{idle}");
    assert_eq!(bench.process()["verdict"], "unknown");

    let mut tracer = tracer().args(["--mode", "mirror"]).spawn();
    tracer.wait_for("tracing pid");
    target.send_line("");
    tracer.wait_for("the verdict is advise [up to 1.0 MiB of managed memory");
    tracer.wait_for("injected pid");
    target.send_line("");
    target.wait_for("with the agent");
    target.finish().assert_success();
    tracer.finish().assert_success();
    let status = &bench.process()["agent_status"];
    assert_eq!([&status["mirrored"], &status["late"]], [&json!(1), &json!(true)]);
}
