//! Builds the probes into the object that `utpx-trace` embeds.
//!
//! The object is committed, so that a plain `cargo build` needs neither `bpf-linker` nor the
//! standard library's source. A hash of what it was built from lies beside it.

mod toolchain;

#[path = "../../utpx-collect/bpf/sources.rs"]
mod sources;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use e2e::workspace;

use self::toolchain::Toolchain;
use crate::shell::run;

const TARGET: &str = "bpfel-unknown-none";
const OBJECT: &str = "utpx-collect/bpf/probes.o";

/// Rebuilds the object, first installing what that needs.
pub fn build() -> Result<()> {
    let hash = sources::hash(workspace())?;
    let toolchain = Toolchain::install(&work_dir())?;
    let flags = [
        r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
        // Version 3 of the instruction set has the atomics that fetch.
        "-Ctarget-cpu=v3".to_owned(),
        format!("-Clinker={}", toolchain.linker.display()),
    ];
    let mut cargo = cargo("build");
    cargo
        .args(["--release", "--target", TARGET, "-Zbuild-std=core"])
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    if let Some(library) = &toolchain.library_source {
        cargo.env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
    }
    run(&mut cargo)?;

    let built = work_dir().join(TARGET).join("release/utpx-ebpf");
    let object = fs::read(&built).with_context(|| format!("cannot read {}", built.display()))?;
    for (path, contents) in [(OBJECT, object), (sources::STAMP, hash.into_bytes())] {
        fs::write(workspace().join(path), contents)
            .with_context(|| format!("cannot write {path}"))?;
    }
    eprintln!("wrote {OBJECT}");
    Ok(())
}

/// Fails if the sources have changed since the object was built.
pub fn check_fresh() -> Result<()> {
    Ok(sources::check(workspace())?)
}

/// Runs rustfmt and clippy on the probes. Clippy checks them for the host, which needs no tools.
pub fn lint() -> Result<()> {
    run(Command::new("cargo").args(["fmt", "--check"]).current_dir(workspace().join("utpx-ebpf")))?;
    run(cargo("clippy").args(["--", "-D", "warnings"]))
}

fn work_dir() -> PathBuf {
    e2e::target_dir().join("ebpf")
}

fn cargo(verb: &str) -> Command {
    let mut cargo = Command::new("cargo");
    cargo.args([verb, "--locked", "--target-dir"]).arg(work_dir());
    // The BPF target needs unstable features; this keeps it on the workspace's compiler.
    cargo.env("RUSTC_BOOTSTRAP", "1").current_dir(workspace().join("utpx-ebpf"));
    cargo
}
