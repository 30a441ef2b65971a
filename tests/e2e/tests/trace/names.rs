//! A library is known by what it exports, and a call is counted once.

use std::fs;

use e2e::{Program, Running};
use serde_json::{Value, json};

use crate::workdir::{FAKE_DRIVER, Workdir};

/// Has `./plugins`, and the fake driver as `engine.bin`. It lacks the simulator, whose perf
/// events would take half a minute to detach.
fn workdir() -> Workdir {
    let workdir = Workdir::with_fake_driver();
    workdir.install(&e2e::compile("trace/plugins.c"), "plugins");
    workdir.install(&workdir.path(FAKE_DRIVER), "engine.bin");
    fs::remove_file(workdir.path("libcuda.so.1")).unwrap();
    workdir
}

fn install_front(workdir: &Workdir, name: &str, behind: &str, flag: &str) {
    let front = Program::new("trace/front.c").library().flag(&format!("-DBEHIND=\"{behind}\""));
    workdir.install(&front.flag(flag).build().unwrap(), name);
}

/// Traces one round of calls to the libraries.
fn trace(workdir: &Workdir, options: &str, libraries: &str) -> Value {
    let script = format!("echo | ./plugins {libraries}");
    let tracer =
        workdir.tracer().args(options.split_whitespace()).args(["--", "sh", "-c", &script]);
    let outcome = tracer.finish();
    assert!(!outcome.assert_success().stderr.contains("cannot probe"), "{outcome}");
    workdir.process()
}

fn calls(process: &Value) -> Value {
    json!([process["calls"]["cuMemAlloc_v2"]["count"], process["launches"]])
}

fn serve(workdir: &Workdir, library: &str) -> Running {
    let mut target = workdir.run(workdir.path("plugins")).arg(library).spawn();
    target.wait_for("ready");
    target
}

fn attach(workdir: &Workdir, target: &Running, options: &[&str]) -> Running {
    let mut tracer =
        workdir.tracer().args(options).arg("--pid").arg(target.pid().to_string()).spawn();
    tracer.wait_for("tracing pid");
    tracer
}

fn one_round(workdir: &Workdir, mut target: Running, tracer: Running) -> Value {
    target.send_line("");
    target.finish().assert_success();
    tracer.finish().assert_success();
    workdir.process()
}

fn end_first_thread(target: &mut Running) {
    target.send_line("-");
    let exe = format!("/proc/{}/exe", target.pid());
    e2e::eventually(|| fs::read_link(&exe).is_err());
}

#[e2e::test(root)]
fn a_library_of_any_name_is_traced_from_its_first_call_and_copies_add_up() {
    let workdir = workdir();
    workdir.install(&workdir.path(FAKE_DRIVER), "torch.libs/libcuda-5f0e.so.1");
    std::os::unix::fs::symlink("engine.bin", workdir.path("libcuda.so")).unwrap();
    let old_hashes = Program::new("trace/stand_in.c").library().flag("-Wl,--hash-style=sysv");
    workdir.install(&old_hashes.build().unwrap(), "sysv");
    let process =
        trace(&workdir, "", "torch.libs/../torch.libs/libcuda-5f0e.so.1 libcuda.so ./sysv");
    assert_eq!((calls(&process), &process["verdict"]), (json!([3, 15]), &json!("ok")));
}

#[e2e::test(root)]
fn a_call_through_forwarders_counts_once() {
    let workdir = workdir();
    // The first jumps, and the second calls.
    install_front(&workdir, "a/libcuda.so.1", "./b/libcuda.so.2", "-O2");
    install_front(&workdir, "b/libcuda.so.2", "./engine.bin", "-O0");
    for options in ["", "--no-returns", "--launch-errors", "--perf-events"] {
        let process = trace(&workdir, options, "./a/libcuda.so.1");
        assert_eq!(calls(&process), json!([1, 5]), "{options}");
    }
}

#[e2e::test(root)]
fn a_tool_a_stub_or_an_empty_library_does_not_hide_the_driver() {
    let workdir = workdir();
    install_front(&workdir, "libtool.so", "./engine.bin", "-DTOOL");
    let process = trace(&workdir, "", "./libtool.so");
    assert_eq!(calls(&process), json!([1, 5]));
    assert_eq!(process["memory"]["device"]["live_bytes"], 0xffff);

    install_front(&workdir, "stubs/libcuda.so", "", "-DSTUB");
    let process = trace(&workdir, "", "./stubs/libcuda.so ./engine.bin");
    assert_eq!(process["calls"]["cuMemAlloc_v2"]["error_codes"], json!({"34": 1}));
    assert_eq!(process["memory"]["device"]["live_bytes"], 4096);

    let link = "-shared -xc /dev/null -xnone -Wl,--no-as-needed -o libcuda.so.5 ./engine.bin";
    workdir.run("cc").args(link.split(' ')).finish().assert_success();
    let process = trace(&workdir, "", "./libcuda.so.5");
    assert_eq!((calls(&process), &process["verdict"]), (json!([1, 5]), &json!("ok")));
}

#[e2e::test(root)]
fn a_running_process_is_traced_when_its_library_was_replaced_and_its_first_thread_has_ended() {
    let workdir = workdir();
    let (mut target, mut bystander) =
        (serve(&workdir, "./engine.bin"), serve(&workdir, "./engine.bin"));
    fs::rename(workdir.path("workload"), workdir.path("engine.bin")).unwrap();
    end_first_thread(&mut target);
    let tracer = attach(&workdir, &target, &[]);
    bystander.send_line("");
    bystander.wait_for("did");
    assert_eq!(calls(&one_round(&workdir, target, tracer)), json!([1, 5]));
}

#[e2e::test(root)]
fn a_first_thread_that_exits_under_the_tracer_loses_no_call_silently() {
    for options in [&[][..], &["--perf-events"]] {
        let workdir = workdir();
        let mut target = serve(&workdir, "./engine.bin");
        let mut tracer = attach(&workdir, &target, options);
        let has_perf_events = fs::read_dir(format!("/proc/{}/fdinfo", tracer.pid())).unwrap();
        let has_perf_events = !has_perf_events
            .flatten()
            .any(|it| fs::read_to_string(it.path()).is_ok_and(|it| it.contains("uprobe_multi")));
        end_first_thread(&mut target);
        if has_perf_events {
            tracer.wait_for("attach again");
        }
        let process = one_round(&workdir, target, tracer);
        assert_eq!(process["missed"]["unprobed_library"], has_perf_events);
        assert_eq!(calls(&process) == json!([1, 5]), !has_perf_events);
    }
}

#[e2e::test(root)]
fn an_agent_of_any_name_is_noticed() {
    let workdir = Workdir::new();
    workdir.install(&e2e::agent(), "libmirror.so");
    let mut target = workdir
        .run(workdir.path("workload"))
        .env("LD_PRELOAD", "./libmirror.so")
        .arg("serve")
        .spawn();
    target.wait_for("ready");
    let tracer = attach(&workdir, &target, &[]);
    target.finish().assert_success();
    tracer.finish().assert_success();
    assert_eq!(workdir.process()["agent"], true);
}
