//! The daemon with return probes that do harm, and without any.

use super::{ALLOW, Node};
use crate::returns::install_detours;

#[e2e::test(root)]
fn the_log_names_a_job_that_a_return_probe_killed_and_no_returns_spares_it() {
    let node = Node::new("");
    install_detours(&node.workdir);
    let daemon = node.start(&[]);
    assert!(!node.job("", "./detours exception").finish().status.success());
    daemon.logs(&["(detours): a thread aborted inside", "--no-returns"]);
    daemon.stop();
    // Its probes are removed in the background, and do the same harm until then.
    assert!(e2e::holds_in_time(|| node.job("", "./detours exception").finish().status.success()));

    let _daemon = node.start(&["--no-returns"]);
    node.job("", "./detours exception").finish().assert_success();
}

#[e2e::test(root)]
fn without_return_probes_the_verdict_follows_the_requested_allocations() {
    let node = Node::new(&format!("{ALLOW}running = false\n"));
    let daemon = node.start(&["--no-returns"]);
    let mut job = node.job("", "./behaviours stranded").spawn();
    job.wait_for("alone");
    daemon.logs(&["the verdict is advise", "of managed memory asked for"]);
    daemon.reaches(&["utpx_processes{", "advise"], 1.0);
    let page = daemon.metrics();
    assert!(!page.contains("utpx_memory_bytes") && !page.contains("failed_allocations"), "{page}");
    job.finish().assert_success();

    let outcome = node.job("", "./behaviours stranded").finish();
    assert_ne!(outcome.assert_success().stdout, "alone\n");
    daemon.logs(&["injected_at_start"]);
}
