//! What Cargo builds for the tests.
//!
//! Under Cargo, each artifact is brought up to date on first use. A test binary that is run
//! directly, as those that need root are, uses what is there.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, io};

use anyhow::{Context, Result, ensure};

pub(crate) const PROFILE_DIR: &str = env!("PROFILE_DIR");

const PACKAGES: [&str; 4] = ["utpx-agent", "utpx-trace", "cuda-sim", "kfd-sim"];

/// Cargo's target directory, wherever `CARGO_TARGET_DIR` put it.
pub fn target_dir() -> &'static Path {
    Path::new(PROFILE_DIR).parent().expect("a profile's directory is inside the target directory")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Artifact {
    Agent,
    Tracer,
    /// `libcuda.so.1`, in a directory of its own.
    Simulator,
    /// `libdrm_amdgpu.so.1`, in a directory of its own.
    KfdSimulator,
}

impl Artifact {
    pub fn build(self) -> Result<PathBuf> {
        static FRESH: Mutex<Vec<Artifact>> = Mutex::new(Vec::new());

        let (package, file) = match self {
            Self::Agent => ("utpx-agent", "libutpx.so"),
            Self::Tracer => ("utpx-trace", "utpx-trace"),
            Self::Simulator => ("cuda-sim", "sim/libcuda.so.1"),
            Self::KfdSimulator => ("kfd-sim", "kfd-sim/libdrm_amdgpu.so.1"),
        };
        let path = Path::new(PROFILE_DIR).join(file);
        let mut fresh = FRESH.lock().expect("no build panics");
        if let Some(cargo) = env::var_os("CARGO").filter(|_| !fresh.contains(&self)) {
            if fresh.is_empty() {
                cargo_build(cargo)?;
            }
            if matches!(self, Self::Simulator | Self::KfdSimulator) {
                let built = format!("lib{}.so", package.replace('-', "_"));
                install(&Path::new(PROFILE_DIR).join(built), &path)
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
            fresh.push(self);
        }
        ensure!(path.exists(), "{} is missing; run `cargo xtask test`", path.display());
        Ok(path)
    }

    /// The directory that the built artifact is in.
    pub fn directory(self) -> Result<PathBuf> {
        let mut directory = self.build()?;
        directory.pop();
        Ok(directory)
    }

    /// A value for `LD_LIBRARY_PATH` that puts the CUDA simulator before any real driver.
    pub fn simulator_search_path() -> Result<OsString> {
        let directory = Self::Simulator.directory()?;
        let inherited = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
        let inherited = inherited.iter().flat_map(env::split_paths);
        Ok(env::join_paths([directory].into_iter().chain(inherited))?)
    }
}

fn cargo_build(cargo: OsString) -> Result<()> {
    let mut command = Command::new(cargo);
    command.current_dir(crate::workspace()).args(["build", "--quiet"]);
    // Each alone would have its dependencies built again, with other features.
    command.args(PACKAGES.iter().flat_map(|package| ["--package", package]));
    command.arg("--target-dir").arg(target_dir());
    command.args(PROFILE_DIR.ends_with("/release").then_some("--release"));
    // Cargo describes the running package in these, and build scripts that watch them would rerun.
    for (name, _) in env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];
        if prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes())) {
            command.env_remove(name);
        }
    }
    let output = command.output().context("cannot run cargo")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "the workspace does not build:\n{errors}");
    Ok(())
}

/// Replaces `to` in one step, and only if it differs: other processes may have it mapped.
fn install(from: &Path, to: &Path) -> io::Result<()> {
    if fs::read(to).ok() == Some(fs::read(from)?) {
        return Ok(());
    }
    let directory = to.parent().expect("the library is in a directory");
    fs::create_dir_all(directory)?;
    let staged = tempfile::NamedTempFile::new_in(directory)?.into_temp_path();
    fs::copy(from, &staged)?;
    Ok(staged.persist(to)?)
}
