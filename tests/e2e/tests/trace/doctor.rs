//! `utpx-trace doctor`.

use std::fs;

use e2e::{Hip, Outcome, Run, Runtime};
use serde_json::Value;

use crate::workdir::Workdir;

/// The first check of that name, as `state: found`. Every miss must have a remedy.
fn check(outcome: &Outcome, name: &str) -> String {
    let diagnosis: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let checks = diagnosis["checks"].as_array().unwrap();
    assert!(checks.iter().all(|it| it["remedy"].is_string() == (it["state"] != "ok")), "{outcome}");
    let check =
        checks.iter().find(|check| check["name"] == name).unwrap_or_else(|| panic!("{outcome}"));
    format!("{}: {}", check["state"].as_str().unwrap(), check["found"].as_str().unwrap())
}

#[e2e::test(root)]
fn as_root_the_probes_are_tried_and_a_broken_library_is_a_miss() {
    let workdir = Workdir::new();
    let doctor = || {
        workdir
            .run(e2e::tracer())
            .env("UTPX_AGENT", e2e::agent())
            .args(["doctor", "--format", "json"])
            .finish()
    };
    let outcome = doctor();
    assert_eq!(check(outcome.assert_success(), "eBPF"), "ok: the probes load");
    assert!(
        check(&outcome, "GPU library")
            .starts_with(&format!("ok: {}", workdir.path("libcuda.so.1").display()))
    );
    assert!(check(&outcome, "userfaultfd").contains("works"));

    fs::write(workdir.path("libcuda.so.1"), "text").unwrap();
    let outcome = doctor();
    assert!(check(&outcome, "GPU library").starts_with("missing: "));
    assert_eq!(outcome.status.code(), Some(1));
}

#[e2e::test]
fn an_ordinary_user_sees_which_checks_did_not_run() {
    let outcome = Run::unprivileged(&e2e::tracer()).args(["doctor", "--format", "json"]).finish();
    assert!(check(&outcome, "privileges").starts_with("limited: not root"));
    assert!(check(&outcome, "GPU library").starts_with("ok: "));
}

#[e2e::test]
fn xnack_follows_the_gpu_and_the_environment() {
    let hip = Hip::require(Runtime::Rocm6);
    let xnack = |value| {
        check(
            &hip.run(e2e::tracer()).env("HSA_XNACK", value).args(["doctor", "-f", "json"]).finish(),
            "XNACK",
        )
    };
    assert!(xnack("0").starts_with("limited: gfx90a is a discrete GPU"));
    assert!(xnack("1").starts_with("ok: XNACK is on"));
}
