//! `cargo xtask gpu-bundle`: one directory that tests and measures utpx on a machine with a GPU.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::shell::{self, cargo};

const SIZE_LIMIT: u64 = 40_000_000;

pub fn build() -> Result<()> {
    gather()?;
    println!("Copy it to a machine with an NVIDIA GPU and nvcc, and run its `run.py` as root.");
    Ok(())
}

/// Returns the directory.
pub fn gather() -> Result<PathBuf> {
    shell::run(cargo().args(["build", "--release"]))?;
    let (release, bundle) =
        (e2e::target_dir().join("release"), e2e::target_dir().join("gpu-bundle"));
    if bundle.exists() {
        fs::remove_dir_all(&bundle)
            .with_context(|| format!("cannot clear {}", bundle.display()))?;
    }
    let tests = e2e::workspace().join("tests");
    let parts = [
        (tests.join("gpu"), ""),
        (tests.join("programs"), "programs"),
        (release.join("utpx-trace"), "utpx-trace"),
        (release.join("libutpx.so"), "libutpx.so"),
    ];
    let size: u64 =
        parts.iter().map(|(from, to)| copy(from, &bundle.join(to))).sum::<Result<_>>()?;
    ensure!(size < SIZE_LIMIT, "the bundle has {size} bytes, over its limit of {SIZE_LIMIT}");
    println!("{} ({:.1} MB)", bundle.display(), size as f64 / 1e6);
    Ok(bundle)
}

/// Copies a file or a tree, and returns its size.
fn copy(from: &Path, to: &Path) -> Result<u64> {
    if !from.is_dir() {
        return fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()));
    }
    fs::create_dir_all(to)?;
    let mut size = 0;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        if name != "__pycache__" {
            size += copy(&from.join(&name), &to.join(&name))?;
        }
    }
    Ok(size)
}
