//! The daemon's resource use under load.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use super::{Daemon, Node, get, repeats};
use crate::workdir::{FAKE_DRIVER, Workdir};

fn resident_megabytes(daemon: &Daemon) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.process.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0 / 1e6
}

#[e2e::test(root)]
fn after_many_short_processes_the_counts_are_exact_and_nothing_leaks() {
    let node = Node::new("");
    let daemon = node.start(&["--exact"]);
    let descriptors =
        || fs::read_dir(format!("/proc/{}/fd", daemon.process.pid())).unwrap().count();
    let (before, processes) = (descriptors(), repeats(300, 10_000));
    let script = format!("seq {processes} | xargs -P 4 -I N ./workload launches 3");
    let jobs = node.job("", "sh -c").arg(script).env("GPU_SIM_COUNTERS", "/dev/null");
    jobs.time_limit(Duration::from_secs(600)).finish().assert_success();
    daemon.reaches(&["utpx_exits_total"], processes.into());
    assert_eq!(daemon.sum(&["utpx_launches_total"]), f64::from(3 * processes));
    assert!(resident_megabytes(&daemon) < 50.0, "{} MB", resident_megabytes(&daemon));
    assert!(descriptors() <= before + 2, "{} descriptors, and {before} before", descriptors());
}

#[e2e::test(root)]
fn workloads_are_capped_and_expire() {
    let node = Node::new("");
    let daemon = node.start(&["--max-workloads", "2", "--expire", "1s"]);
    let jobs: Vec<_> = (0..5)
        .map(|job| node.job(&format!("slurm/job_{job}"), "./behaviours hold 1").spawn())
        .collect();
    daemon.reaches(&["utpx_memory_bytes{", "hpc_job"], (2 << 20).into());
    daemon.reaches(&["utpx_memory_bytes{", r#"program="(other)""#], (3 << 20).into());
    jobs.into_iter().for_each(|job| _ = job.finish().assert_success());
    e2e::eventually(|| !daemon.metrics().contains("program="));
}

#[e2e::test(root)]
fn many_launches_are_sampled_and_marked_as_estimates_while_allocations_stay_exact() {
    let node = Node::new("");
    let node = Node { workdir: Workdir::with_fake_driver(), ..node };
    node.set_policy("");
    node.workdir.install(&node.workdir.path(FAKE_DRIVER), "libcuda.so.1");
    let daemon = node.start(&[]);
    let mut storm = node.job("", "./storm ./libcuda.so.1 paced").spawn();
    storm.wait_for("made");
    let doctor = node.workdir.run(e2e::tracer()).arg("doctor").finish().stdout;
    let can_sample = doctor.lines().any(|it| it.starts_with("ok") && it.contains("multi-uprobe"));
    daemon.reaches(&["utpx_sampling"], f64::from(can_sample));
    let made: f64 =
        storm.finish().assert_success().stdout.split_whitespace().nth(1).unwrap().parse().unwrap();
    daemon.reaches(&["utpx_allocations_total"], 500.0);
    if !can_sample {
        return daemon.reaches(&["utpx_launches_total", "counted"], made);
    }
    let [counted, estimated] =
        ["counted", "estimated"].map(|how| daemon.sum(&["utpx_launches_total", how]));
    assert!(counted < made / 2.0 && estimated > counted, "{counted} + {estimated} of {made}");
    daemon.reaches(&["utpx_sampling"], 0.0);
}

#[e2e::test(root)]
fn slow_scrapers_block_neither_another_nor_the_tracing() {
    let node = Node::new("");
    let daemon = node.start(&[]);
    let slow = |_| {
        let mut stream = TcpStream::connect(&daemon.address).unwrap();
        stream.write_all(b"GET /metrics HT").unwrap();
        stream
    };
    let (_slow, start): (Vec<_>, _) = ((0..100).map(slow).collect(), Instant::now());
    assert_eq!(get(&daemon.address, "/healthz"), (200, "ok\n".into()));
    assert_eq!(get(&daemon.address, "/").0, 404);
    node.job("", "./workload launches 7").finish().assert_success();
    daemon.reaches(&["utpx_launches_total"], 7.0);
    assert!(start.elapsed() < Duration::from_secs(15), "a slow client is dropped only after 30 s");
}
