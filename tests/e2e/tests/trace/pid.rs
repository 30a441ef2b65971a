//! `utpx-trace --pid`.

use std::fs;

use e2e::Running;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::workdir::{Workdir, kernels, launch};

fn attach(workdir: &Workdir, target: &Running, options: &[&str]) -> Running {
    let mut tracer =
        workdir.tracer().arg("--pid").arg(target.pid().to_string()).args(options).spawn();
    tracer.wait_for("tracing pid");
    tracer
}

#[e2e::test(root)]
fn an_interrupt_prints_what_the_target_alone_did_since_the_attach() {
    for options in [&[][..], &["--perf-events"]] {
        let workdir = Workdir::new();
        let (mut target, mut bystander) = (workdir.serve(), workdir.serve());
        launch(&mut target, 100);
        fs::remove_file(workdir.path("libcuda.so.1")).unwrap();
        let tracer = attach(&workdir, &target, options);
        launch(&mut target, 25);
        launch(&mut bystander, 1000);
        tracer.signal(Signal::SIGINT);
        tracer.finish().assert_success();

        let process = workdir.process();
        assert_eq!((&process["pid"], &process["exited"]), (&json!(target.pid()), &json!(false)));
        assert_eq!(kernels(&process), [("tick()", 25)]);
        assert_eq!(process["calls"]["cuMemAlloc_v2"]["bytes"], 64);
        assert_eq!(process["verdict"], "unknown");
        let rerun = format!("sudo utpx-trace -- {} serve", workdir.path("workload").display());
        assert_eq!(process["command"], rerun);
        launch(&mut target, 1);
        target.finish().assert_success();
    }
}

#[e2e::test(root)]
fn a_duration_ends_the_trace_and_the_report_is_on_stdout() {
    let workdir = Workdir::new();
    let target = workdir.serve();
    let tracer = workdir.run(e2e::tracer()).args(["--format", "json", "--duration", "200ms"]);
    let outcome = tracer.arg("--pid").arg(target.pid().to_string()).finish();
    let report: Value = serde_json::from_str(&outcome.assert_success().stdout).unwrap();
    assert!(report["duration_seconds"].as_f64().unwrap() >= 0.2);
    assert_eq!(report["processes"][0]["missed"]["late_attach"], true);
    assert_eq!(report["processes"][0]["calls"], json!({}));
}

#[e2e::test(root)]
fn the_targets_exit_ends_the_trace() {
    let workdir = Workdir::new();
    let mut target = workdir.serve();
    let tracer = attach(&workdir, &target, &[]);
    launch(&mut target, 6);
    target.finish().assert_success();
    tracer.finish().assert_success();
    let process = workdir.process();
    assert_eq!((kernels(&process), &process["exited"]), (vec![("tick()", 6)], &json!(true)));
}

#[e2e::test(root)]
fn killing_the_tracer_in_mid_run_does_not_harm_the_target() {
    let workdir = Workdir::new();
    let mut target = workdir.serve();
    let tracer = attach(&workdir, &target, &["--launch-errors"]);
    launch(&mut target, 1);
    target.send_line("50000");
    tracer.signal(Signal::SIGKILL);
    assert!(target.finish().assert_success().stdout.ends_with("made 50000\n"));
}

#[e2e::test(root)]
fn with_inject_the_agent_is_injected_once_the_verdict_calls_for_it_and_its_status_is_reported() {
    let workdir = Workdir::with_behaviours();
    let mut target = workdir.run(workdir.path("behaviours")).arg("stranded").spawn();
    target.wait_for("alone");
    let tracer = || {
        workdir
            .tracer()
            .env("UTPX_AGENT", e2e::agent())
            .args(["--inject", "--pid"])
            .arg(target.pid().to_string())
    };
    let idle = tracer().args(["--duration", "100ms"]).finish();
    assert!(idle.assert_success().stderr.contains("was not injected"), "{idle}");
    assert_eq!(workdir.process()["verdict"], "unknown");

    let mut tracer = tracer().args(["--mode", "mirror"]).spawn();
    tracer.wait_for("tracing pid");
    target.send_line("");
    tracer.wait_for("the verdict is advise [up to 1.0 MiB of managed memory");
    tracer.wait_for("injected pid");
    target.send_line("");
    target.wait_for("with the agent");
    target.finish().assert_success();
    tracer.finish().assert_success();
    let status = &workdir.process()["agent_status"];
    assert_eq!([&status["mirrored"], &status["late"]], [&json!(1), &json!(true)]);
}
