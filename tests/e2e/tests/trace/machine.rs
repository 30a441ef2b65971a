//! Traces of every process, each inside a cgroup or a pid namespace of its own.

use std::fs;
use std::time::{Duration, Instant};

use e2e::{Cgroup, Run, Running, eventually};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::workdir::{FAKE_DRIVER, Workdir, kernels, launch, launches};

const CONTAINER: &str = "c0ffee0123456789c0ffee0123456789c0ffee0123456789c0ffee0123456789";
const POD: &str = "6f1c2d3e-0a1b-4c5d-8e9f-001122334455";

fn watch(workdir: &Workdir, cgroup: &Cgroup, options: &[&str]) -> Running {
    let mut tracer = workdir.tracer().arg("--cgroup").arg(cgroup.path()).args(options).spawn();
    tracer.wait_for("tracing the GPU processes in /");
    tracer
}

fn end(workdir: &Workdir, tracer: Running) -> Vec<Value> {
    tracer.signal(Signal::SIGINT);
    tracer.finish().assert_success();
    workdir.report()
}

fn inside(workdir: &Workdir, cgroup: &Cgroup, below: &str, program: &str) -> Run {
    workdir.run("sh").args(cgroup.entering(below, program))
}

fn serve(run: Run) -> Running {
    let mut server = run.arg("serve").spawn();
    server.wait_for("ready");
    server
}

/// How many of the tracer's descriptors are of files whose path has `part`.
fn open_descriptors(tracer: &Running, part: &str) -> usize {
    let entries = fs::read_dir(format!("/proc/{}/fd", tracer.pid())).unwrap().flatten();
    let targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
    targets.filter(|target| target.to_string_lossy().contains(part)).count()
}

/// Waits until the process has a probe in the fake driver, which leaves it a private page.
fn await_probes(pid: u32) {
    eventually(|| {
        let regions = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
        let code = regions
            .lines()
            .skip_while(|line| !(line.contains("r-xp") && line.contains("libcuda.so.9")));
        code.filter(|line| line.starts_with("Anonymous:"))
            .take(1)
            .any(|line| !line.ends_with(" 0 kB"))
    });
    // The probes at the entries follow those at the returns.
    std::thread::sleep(e2e::scaled_timeout(Duration::from_millis(300)));
}

#[e2e::test(root)]
fn two_hundred_processes_that_come_and_go_in_a_pid_namespace_are_each_counted_exactly() {
    let workdir = Workdir::new();
    let script = r#"mkfifo said; "$0" --format json --output report.json 2>said & tracer=$!
        exec 3<said; read line <&3
        seq 200 | xargs -P 8 -n 1 ./workload launches && kill -INT $tracer && wait $tracer && cat <&3"#;
    let unshare =
        workdir.run("unshare").args(["--pid", "--fork", "--mount-proc", "sh", "-c", script]);
    assert_eq!(unshare.arg(e2e::tracer()).finish().assert_success().stdout, "");
    let processes = workdir.report();
    let mut counts = launches(&processes);
    counts.sort_unstable();
    assert_eq!(counts, (1..=200).collect::<Vec<_>>());
    for process in &processes {
        assert_eq!(kernels(process), [("tick()", process["launches"].as_u64().unwrap())]);
        let seen = [&process["name"], &process["exited"], &process["verdict"], &process["uid"]];
        assert_eq!(seen, [&json!("workload"), &json!(true), &json!("ok"), &json!(0)]);
    }
}

#[e2e::test(root)]
fn a_cgroup_has_its_old_and_new_processes_and_those_that_move_in_but_no_others() {
    let cgroup = Cgroup::new();
    let workdir = Workdir::new();
    let mut old = serve(inside(&workdir, &cgroup, "a/b", "./workload"));
    let (mut bystander, mut mover) = (workdir.serve(), workdir.serve());
    launch(&mut old, 100);
    let tracer = watch(&workdir, &cgroup, &[]);
    launch(&mut old, 3);
    launch(&mut bystander, 50);
    launch(&mut mover, 60);
    inside(&workdir, &cgroup, "c", "./workload").args(["launches", "4"]).finish().assert_success();
    fs::write(cgroup.path().join("c/cgroup.procs"), mover.pid().to_string()).unwrap();
    launch(&mut mover, 5);
    old.finish().assert_success();

    let mut processes = end(&workdir, tracer);
    processes.sort_by_key(|process| process["launches"].as_u64());
    assert_eq!(launches(&processes), [3, 4, 5]);
    let field = |pointer| {
        processes.iter().map(|it| it.pointer(pointer).unwrap().clone()).collect::<Value>()
    };
    assert_eq!(field("/missed/late_attach"), json!([true, false, true]));
    assert_eq!(field("/exited"), json!([true, true, false]));
    assert_eq!(field("/kernels/0/name"), json!(["tick()", "tick()", "tick()"]));
    assert!(processes[1]["cgroup"].as_str().unwrap().ends_with("/c"), "{:#}", processes[1]);
}

#[e2e::test(root)]
fn a_process_is_named_by_its_job_its_pod_and_its_container() {
    let cgroup = Cgroup::new();
    let workdir = Workdir::new();
    let in_pod = format!("kubepods/burstable/pod{POD}/{CONTAINER}");
    let _servers = [&in_pod, "slurmstepd.scope/job_4711/step_0"]
        .map(|it| serve(inside(&workdir, &cgroup, it, "./workload")));
    let script = format!(
        r#"mount -t tmpfs none /var/log && mkdir /var/log/containers &&
        touch /var/log/containers/bert-0_lab_trainer-{CONTAINER}.log && exec "$@""#
    );
    let tracer =
        workdir.run("unshare").args(["--mount", "sh", "-c", &script, "sh"]).arg(e2e::tracer());
    let outcome = tracer.args(["--duration", "1ms", "--cgroup"]).arg(cgroup.path()).finish();
    for places in
        ["still running, pod lab/bert-0, container trainer\n", "still running, job 4711\n"]
    {
        assert!(outcome.assert_success().stdout.contains(places), "{outcome}");
    }
}

#[e2e::test(root)]
fn a_library_is_found_at_a_later_dlopen_and_released_after_the_dlclose() {
    let cgroup = Cgroup::new();
    let workdir = Workdir::with_fake_driver();
    let tracer = watch(&workdir, &cgroup, &["--keep-probes", "100ms"]);
    let links = open_descriptors(&tracer, "bpf_link");
    let mut storm = inside(&workdir, &cgroup, "", "./storm")
        .args([&format!("./{FAKE_DRIVER}"), "2", "10"])
        .spawn();
    storm.wait_for("ready");
    await_probes(storm.pid());
    storm.send_line("");
    storm.wait_for("stormed");
    assert_eq!(open_descriptors(&tracer, FAKE_DRIVER), 1);
    storm.send_line("");
    eventually(|| {
        (open_descriptors(&tracer, FAKE_DRIVER), open_descriptors(&tracer, "bpf_link"))
            == (0, links)
    });

    let [process] = end(&workdir, tracer).try_into().unwrap();
    assert_eq!(
        (kernels(&process), &process["missed"]["late_attach"]),
        (vec![("storm()", 20)], &json!(true))
    );
}

#[e2e::test(root)]
fn two_containers_of_one_image_share_one_set_of_probes() {
    let cgroup = Cgroup::new();
    let workdir = Workdir::with_fake_driver();
    workdir.install(&workdir.path(FAKE_DRIVER), "image/libcuda.so.9");
    let tracer = watch(&workdir, &cgroup, &[]);
    let script =
        "mkdir -p $0/top $0/root && mount -t overlay none -o lowerdir=$0/top:image $0/root &&
        exec ./storm $0/root/libcuda.so.9 1 $0";
    let containers = ["7", "9"].map(|calls| {
        let mut storm = inside(&workdir, &cgroup, "", "unshare")
            .args(["--mount", "sh", "-c", script, calls])
            .spawn();
        storm.wait_for("ready");
        await_probes(storm.pid());
        storm
    });
    containers.into_iter().for_each(|storm| _ = storm.finish().assert_success());
    assert_eq!(launches(&end(&workdir, tracer)), [7, 9]);
}

#[e2e::test(root)]
fn a_file_that_never_opens_blocks_neither_the_trace_nor_its_end() {
    let cgroup = Cgroup::new();
    let workdir = Workdir::with_fake_driver();
    let lease = |name: &str| {
        workdir.install(&workdir.path(FAKE_DRIVER), name);
        let mut holder = inside(&workdir, &cgroup, "", "./storm").args([name, "lease"]).spawn();
        holder.wait_for("leased");
        holder
    };
    let mut tracer = watch(&workdir, &cgroup, &[]);
    let _first = lease("libcuda.so.7");
    inside(&workdir, &cgroup, "", "./workload").args(["launches", "4"]).finish().assert_success();
    tracer.wait_for("libcuda.so.7: reading it took too long");

    let (_second, interrupted) = (lease("libcuda.so.8"), Instant::now());
    let processes = end(&workdir, tracer);
    assert!(interrupted.elapsed() < Duration::from_millis(2500));
    assert_eq!(launches(&processes), [0, 4, 0]);
    assert_eq!(processes[0]["missed"]["unprobed_library"], true);
}

#[e2e::test(root)]
fn in_a_pipe_the_live_view_is_plain_lines() {
    let cgroup = Cgroup::new();
    let workdir = Workdir::with_behaviours();
    let mut target = inside(&workdir, &cgroup, "slurm/job_9", "./behaviours").arg("busy").spawn();
    target.wait_for("ready");
    let mut tracer = workdir
        .run(e2e::tracer())
        .args(["--interval", "100ms", "--cgroup"])
        .arg(cgroup.path())
        .spawn();
    tracer.wait_for(&format!(
        "pid {} (behaviours), job 9: finding: memory is allocated and freed",
        target.pid()
    ));
    tracer.signal(Signal::SIGTERM);
    let text = tracer.finish().stdout;
    assert!(text.lines().next().unwrap().contains(" launches/s, "), "{text}");
    assert!(text.contains("\nutpx-trace: 1 process used") && !text.contains('\x1b'), "{text}");
}
