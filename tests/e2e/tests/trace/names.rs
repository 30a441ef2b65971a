//! A library is known by what it exports, and a call is counted once.

use std::fs;

use e2e::{Program, Running};
use serde_json::{Value, json};

use crate::bench::{Bench, STAND_IN};

/// Has `./plugins`, and the stand-in driver as `engine.bin`. It lacks the simulator, whose perf
/// events would take half a minute to come out.
fn bench() -> Bench {
    let bench = Bench::with_stand_in();
    bench.install(&e2e::compile("trace/plugins.c"), "plugins");
    bench.install(&bench.path(STAND_IN), "engine.bin");
    fs::remove_file(bench.path("libcuda.so.1")).unwrap();
    bench
}

fn install_front(bench: &Bench, name: &str, behind: &str, flag: &str) {
    let front = Program::new("trace/front.c").library().flag(&format!("-DBEHIND=\"{behind}\""));
    bench.install(&front.flag(flag).build().unwrap(), name);
}

/// Traces one round of calls to the libraries.
fn trace(bench: &Bench, options: &str, libraries: &str) -> Value {
    let script = format!("echo | ./plugins {libraries}");
    let tracer = bench.tracer().args(options.split_whitespace()).args(["--", "sh", "-c", &script]);
    let outcome = tracer.finish();
    assert!(!outcome.assert_success().stderr.contains("cannot probe"), "{outcome}");
    bench.process()
}

fn calls(process: &Value) -> Value {
    json!([process["calls"]["cuMemAlloc_v2"]["count"], process["launches"]])
}

fn serve(bench: &Bench, library: &str) -> Running {
    let mut target = bench.run(bench.path("plugins")).arg(library).spawn();
    target.wait_for("ready");
    target
}

fn attach(bench: &Bench, target: &Running, options: &[&str]) -> Running {
    let mut tracer =
        bench.tracer().args(options).arg("--pid").arg(target.pid().to_string()).spawn();
    tracer.wait_for("tracing pid");
    tracer
}

fn one_round(bench: &Bench, mut target: Running, tracer: Running) -> Value {
    target.send_line("");
    target.finish().assert_success();
    tracer.finish().assert_success();
    bench.process()
}

fn end_first_thread(target: &mut Running) {
    target.send_line("-");
    let exe = format!("/proc/{}/exe", target.pid());
    e2e::eventually(|| fs::read_link(&exe).is_err());
}

#[test]
fn a_library_of_any_name_is_traced_from_its_first_call_and_copies_add_up() {
    if e2e::needs_root() {
        return;
    }
    let bench = bench();
    bench.install(&bench.path(STAND_IN), "torch.libs/libcuda-5f0e.so.1");
    std::os::unix::fs::symlink("engine.bin", bench.path("libcuda.so")).unwrap();
    let old_hashes = Program::new("trace/stand_in.c").library().flag("-Wl,--hash-style=sysv");
    bench.install(&old_hashes.build().unwrap(), "sysv");
    let process = trace(&bench, "", "torch.libs/../torch.libs/libcuda-5f0e.so.1 libcuda.so ./sysv");
    assert_eq!((calls(&process), &process["verdict"]), (json!([3, 15]), &json!("ok")));
}

#[test]
fn a_call_through_forwarders_counts_once() {
    if e2e::needs_root() {
        return;
    }
    let bench = bench();
    // The first jumps, and the second calls.
    install_front(&bench, "a/libcuda.so.1", "./b/libcuda.so.2", "-O2");
    install_front(&bench, "b/libcuda.so.2", "./engine.bin", "-O0");
    for options in ["", "--no-returns", "--launch-errors", "--perf-events"] {
        let process = trace(&bench, options, "./a/libcuda.so.1");
        assert_eq!(calls(&process), json!([1, 5]), "{options}");
    }
}

#[test]
fn a_tool_a_stub_or_an_empty_library_does_not_hide_the_driver() {
    if e2e::needs_root() {
        return;
    }
    let bench = bench();
    install_front(&bench, "libtool.so", "./engine.bin", "-DTOOL");
    let process = trace(&bench, "", "./libtool.so");
    assert_eq!(calls(&process), json!([1, 5]));
    assert_eq!(process["memory"]["device"]["live_bytes"], 0xffff);

    install_front(&bench, "stubs/libcuda.so", "", "-DSTUB");
    let process = trace(&bench, "", "./stubs/libcuda.so ./engine.bin");
    assert_eq!(process["calls"]["cuMemAlloc_v2"]["error_codes"], json!({"34": 1}));
    assert_eq!(process["memory"]["device"]["live_bytes"], 4096);

    let link = "-shared -xc /dev/null -xnone -Wl,--no-as-needed -o libcuda.so.5 ./engine.bin";
    bench.run("cc").args(link.split(' ')).finish().assert_success();
    let process = trace(&bench, "", "./libcuda.so.5");
    assert_eq!((calls(&process), &process["verdict"]), (json!([1, 5]), &json!("ok")));
}

#[test]
fn a_running_process_is_traced_when_its_library_was_replaced_and_its_first_thread_has_ended() {
    if e2e::needs_root() {
        return;
    }
    let bench = bench();
    let (mut target, mut bystander) =
        (serve(&bench, "./engine.bin"), serve(&bench, "./engine.bin"));
    fs::rename(bench.path("workload"), bench.path("engine.bin")).unwrap();
    end_first_thread(&mut target);
    let tracer = attach(&bench, &target, &[]);
    bystander.send_line("");
    bystander.wait_for("did");
    assert_eq!(calls(&one_round(&bench, target, tracer)), json!([1, 5]));
}

#[test]
fn a_first_thread_that_ends_under_the_tracer_loses_no_call_in_silence() {
    if e2e::needs_root() {
        return;
    }
    for options in [&[][..], &["--perf-events"]] {
        let bench = bench();
        let mut target = serve(&bench, "./engine.bin");
        let mut tracer = attach(&bench, &target, options);
        let has_perf_events = fs::read_dir(format!("/proc/{}/fdinfo", tracer.pid())).unwrap();
        let has_perf_events = !has_perf_events
            .flatten()
            .any(|it| fs::read_to_string(it.path()).is_ok_and(|it| it.contains("uprobe_multi")));
        end_first_thread(&mut target);
        if has_perf_events {
            tracer.wait_for("attach again");
        }
        let process = one_round(&bench, target, tracer);
        assert_eq!(process["missed"]["unprobed_library"], has_perf_events);
        assert_eq!(calls(&process) == json!([1, 5]), !has_perf_events);
    }
}

#[test]
fn an_agent_of_any_name_is_noticed() {
    if e2e::needs_root() {
        return;
    }
    let bench = Bench::new();
    bench.install(&e2e::agent(), "libmirror.so");
    let mut target =
        bench.run(bench.path("workload")).env("LD_PRELOAD", "./libmirror.so").arg("serve").spawn();
    target.wait_for("ready");
    let tracer = attach(&bench, &target, &[]);
    target.finish().assert_success();
    tracer.finish().assert_success();
    assert_eq!(bench.process()["agent"], true);
}
