//! `cargo xtask lint`: formatting, lints and types, in Rust and Python.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, cargo};
use crate::{ebpf, system};

const STRICT: [&str; 3] = ["--", "--deny", "warnings"];
const PYTHON_TOOLS: [&str; 2] = ["ruff==0.14.0", "mypy==1.18.2"];

/// Runs every check, and reports the first that failed.
pub fn run() -> Result<()> {
    let results = [
        shell::run(cargo().args(["fmt", "--all", "--check"])),
        shell::run(clippy().args(["--workspace", "--all-targets"]).args(STRICT)),
        fuzz_target(),
        ebpf::lint(),
        python(),
    ];
    results.into_iter().collect()
}

/// It is a workspace of its own, so that only fuzzing needs its build flags.
fn fuzz_target() -> Result<()> {
    let manifest = ["--manifest-path", "utpx-codeobject/fuzz/Cargo.toml"];
    shell::run(cargo().args(["fmt", "--check"]).args(manifest))?;
    // Nothing is linked, so the fuzzer's runtime need not be compiled.
    let unused = e2e::target_dir().join("libunused.a");
    std::fs::write(&unused, "")?;
    shell::run(clippy().args(manifest).args(STRICT).env("CUSTOM_LIBFUZZER_PATH", unused))
}

/// In a directory of its own, so that tests can be built meanwhile.
fn clippy() -> Command {
    let mut command = cargo();
    command.args(["clippy", "--target-dir"]).arg(e2e::target_dir().join("lint"));
    command
}

fn python() -> Result<()> {
    let tools = python_tools()?;
    let caches = e2e::target_dir().join("python-cache");
    let check = |tool: &str, args: &[&str]| {
        shell::run(
            Command::new(tools.join(tool))
                .args(args)
                .current_dir(e2e::workspace())
                .env("RUFF_CACHE_DIR", caches.join("ruff"))
                .env("MYPY_CACHE_DIR", caches.join("mypy")),
        )
    };
    [check("ruff", &["format", "--check"]), check("ruff", &["check"]), check("mypy", &[])]
        .into_iter()
        .collect()
}

/// The `bin` directory of a virtual environment that has [`PYTHON_TOOLS`].
fn python_tools() -> Result<PathBuf> {
    let environment = e2e::target_dir().join("venv");
    let bin = environment.join("bin");
    if !bin.join("pip").exists() {
        system::PYTHON_VENV.require()?;
        shell::run(Command::new("python3").args(["-m", "venv"]).arg(&environment))?;
    }
    let install = ["install", "--quiet", "--disable-pip-version-check"];
    shell::run(Command::new(bin.join("pip")).args(install).args(PYTHON_TOOLS))?;
    Ok(bin)
}
