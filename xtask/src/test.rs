//! `cargo xtask test`: every test that needs no GPU.
//!
//! Everything is built and run as the user. Tests that need root list themselves instead of
//! running, and only those are then run through sudo.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use e2e::Artifact;
use rocm::Stack;

use crate::{ebpf, shell, system};

pub fn run(filter: Option<&str>) -> Result<()> {
    system::CXX_COMPILER.require()?;
    ebpf::check_fresh()?;
    thread::scope(|scope| {
        // Installing is mostly waiting. The tests that lack something say so themselves.
        scope.spawn(|| {
            Stack::ALL.into_iter().for_each(|stack| _ = system::install_hip(stack));
            for tool in system::TEST_TOOLS {
                tool.require().unwrap_or_else(|error| eprintln!("xtask: {error:#}"));
            }
            system::unpack_prometheus().unwrap_or_else(|error| eprintln!("xtask: {error:#}"));
        });
        [Artifact::Agent, Artifact::Tracer, Artifact::Simulator, Artifact::HsaSimulator]
            .into_iter()
            .try_for_each(|artifact| artifact.build().map(drop))
    })?;
    let deferred = tempfile::NamedTempFile::new()?;
    let as_user = shell::run(
        shell::cargo()
            .args(["test", "--workspace", "--no-fail-fast"])
            .args(filter)
            .env("RUST_TEST_THREADS", test_threads())
            .env(e2e::DEFERRED_TESTS, deferred.path()),
    );
    let as_root = run_as_root(&fs::read_to_string(deferred.path())?);
    as_user.and(as_root)
}

/// Most tests wait more than they compute.
fn test_threads() -> String {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    env::var("RUST_TEST_THREADS").unwrap_or_else(|_| (cores + 2).to_string())
}

fn run_as_root(deferred: &str) -> Result<()> {
    let mut by_binary: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (binary, test) in deferred.lines().filter_map(|line| line.split_once('\t')) {
        by_binary.entry(binary).or_default().push(test);
    }
    if by_binary.is_empty() {
        return Ok(());
    }
    let in_ci = env::var_os("CI").is_some_and(|ci| ci == "true");
    let count = deferred.lines().count();
    if !shell::can_become_root() {
        ensure!(!in_ci, "{count} tests need root, and sudo does not work; run as root");
        eprintln!("xtask: SKIPPED {count} tests that need root, because sudo does not work");
        return Ok(());
    }
    eprintln!("xtask: running {count} tests as root");
    // What root compiles goes to a folder that it removes again, so the user can still clean up.
    let programs = tempfile::tempdir()?;
    fs::set_permissions(&programs, Permissions::from_mode(0o755))?;
    let results: Vec<_> = by_binary
        .iter()
        .map(|(binary, tests)| run_binary(binary, tests, programs.path(), in_ci))
        .collect();
    shell::run(shell::as_root("rm").arg("-r").arg(programs.keep()))?;
    results.into_iter().collect()
}

fn run_binary(binary: &str, tests: &[&str], programs: &Path, in_ci: bool) -> Result<()> {
    let programs = format!("{}={}", e2e::PROGRAMS_DIR, programs.display());
    let stacks = format!("{}={}", rocm::CACHE_VARIABLE, rocm::cache_dir()?.display());
    let mut command = shell::as_root("env");
    shell::run(
        command.args([&programs, &stacks, &format!("CI={in_ci}"), binary, "--exact"]).args(tests),
    )
}
