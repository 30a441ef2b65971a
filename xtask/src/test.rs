//! `cargo xtask test`: every test that needs no GPU.
//!
//! Everything is built and run as the user. Tests that need root list themselves instead of
//! running, and only those are then run through sudo. Last, some run again on an old kernel.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use e2e::Artifact;
use rocm::Stack;
use tempfile::TempDir;

use crate::vm::{self, Machine};
use crate::{ebpf, shell, system};

pub fn run(filter: Option<&str>) -> Result<()> {
    let machine = prepare(None)?;
    let deferred = tempfile::NamedTempFile::new()?;
    let as_user = shell::run(
        shell::cargo()
            .args(["test", "--workspace", "--no-fail-fast"])
            .args(filter)
            .env("RUST_TEST_THREADS", test_threads())
            .env(e2e::DEFERRED_TESTS, deferred.path()),
    );
    let programs = RootsPrograms::new()?;
    let as_root = run_as_root(&fs::read_to_string(deferred.path())?, programs.0.path());
    let on_old_kernel = match machine {
        Ok(machine) => vm::run_listed(&machine, filter.unwrap_or_default(), programs.0.path()),
        Err(error) => skip(&format!("the tests on Linux 6.1, because {error:#}")),
    };
    as_user.and(as_root).and(on_old_kernel)
}

/// A copy of the compiled programs, to which root's tests add theirs. Root removes it again, so
/// that the user can still clean up.
struct RootsPrograms(TempDir);

impl RootsPrograms {
    fn new() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
        let compiled = e2e::programs_dir();
        if compiled.exists() {
            shell::run(Command::new("cp").arg("--archive").arg(compiled).arg(directory.path()))?;
        }
        Ok(Self(directory))
    }
}

impl Drop for RootsPrograms {
    fn drop(&mut self) {
        if fs::remove_dir_all(&self.0).is_err() {
            shell::succeeds(shell::as_root("rm").arg("-r").arg(self.0.path()));
        }
    }
}

/// Builds and installs what the tests use, and returns the virtual machine or why there is none.
pub fn prepare(kernel: Option<&Path>) -> Result<Result<Machine>> {
    system::CXX_COMPILER.require()?;
    ebpf::check_fresh()?;
    thread::scope(|scope| {
        // Installing is mostly waiting. The tests that lack something say so themselves.
        let installer = scope.spawn(|| {
            Stack::ALL.into_iter().for_each(|stack| _ = system::install_hip(stack));
            for tool in system::TEST_TOOLS {
                tool.require().unwrap_or_else(|error| eprintln!("xtask: {error:#}"));
            }
            system::unpack_prometheus().unwrap_or_else(|error| eprintln!("xtask: {error:#}"));
            Machine::prepare(kernel)
        });
        [Artifact::Agent, Artifact::Tracer, Artifact::Simulator, Artifact::HsaSimulator]
            .into_iter()
            .try_for_each(|artifact| artifact.build().map(drop))?;
        Ok(installer.join().expect("installing does not panic"))
    })
}

fn skip(what: &str) -> Result<()> {
    ensure!(!e2e::is_ci(), "cannot run {what}");
    eprintln!("xtask: SKIPPED {what}");
    Ok(())
}

/// Most tests wait more than they compute.
fn test_threads() -> String {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    env::var("RUST_TEST_THREADS").unwrap_or_else(|_| (cores + 2).to_string())
}

fn run_as_root(deferred: &str, programs: &Path) -> Result<()> {
    let mut by_binary: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (binary, test) in deferred.lines().filter_map(|line| line.split_once('\t')) {
        by_binary.entry(binary).or_default().push(test);
    }
    if by_binary.is_empty() {
        return Ok(());
    }
    let count = deferred.lines().count();
    if !shell::can_become_root() {
        return skip(&format!("{count} tests that need root, because sudo does not work"));
    }
    eprintln!("xtask: running {count} tests as root");
    let results: Vec<_> =
        by_binary.iter().map(|(binary, tests)| run_binary(binary, tests, programs)).collect();
    results.into_iter().collect()
}

fn run_binary(binary: &str, tests: &[&str], programs: &Path) -> Result<()> {
    let programs = format!("{}={}", e2e::PROGRAMS_DIR, programs.display());
    let stacks = format!("{}={}", rocm::CACHE_VARIABLE, rocm::cache_dir()?.display());
    let (mut command, ci) = (shell::as_root("env"), format!("CI={}", e2e::is_ci()));
    shell::run(command.args([&programs, &stacks, &ci, binary, "--exact"]).args(tests))
}
