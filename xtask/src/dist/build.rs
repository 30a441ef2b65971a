//! Builds the command against an old glibc, and checks that it and its agent start there.
//!
//! The linker and its libgcc are conda-forge's too: a newer system's unwinder needs glibc 2.35.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use goblin::elf::Elf;

use crate::shell::{self, cargo, output};

pub const GLIBC: &str = "2.28";
const TARGET: &str = "x86_64-unknown-linux-gnu";
const CONDA_TARGET: &str = "x86_64-conda-linux-gnu";

pub struct Built {
    pub command: PathBuf,
    /// The same bytes as the command's own copy.
    pub agent: PathBuf,
}

pub fn build(work: &Path) -> Result<Built> {
    let toolchain = work.join(format!("toolchain-{GLIBC}"));
    let packages = ["gcc_impl_linux-64=13", &format!("sysroot_linux-64={GLIBC}")];
    // gcc's own rules would add the environment's directory to every file's search path.
    let specs = toolchain.join("plain.specs");
    let linker = toolchain.join(format!("bin/{CONDA_TARGET}-gcc"));
    if !specs.exists() {
        rocm::conda_create(&toolchain, &packages)?;
        fs::write(&specs, output(Command::new(&linker).arg("-dumpspecs"))?)?;
    }
    let flags = [
        format!("-Clinker={}", linker.display()),
        format!("-Clink-arg=-specs={}", specs.display()),
    ];
    let mut build = cargo();
    build.args(["build", "--release", "--locked", "--package", "utpx-trace", "--target", TARGET]);
    shell::run(
        build.env("CARGO_TARGET_DIR", work).env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")),
    )?;

    let command = work.join(TARGET).join("release/utpx-trace");
    let old_glibc = toolchain.join(CONDA_TARGET).join("sysroot/lib64");
    let on_old_glibc = || {
        let mut loader = Command::new(old_glibc.join("ld-linux-x86-64.so.2"));
        let libraries = format!("{}:{}/lib", old_glibc.display(), toolchain.display());
        loader.arg("--library-path").arg(libraries).env("LD_BIND_NOW", "1").arg(&command);
        loader
    };
    let (agent, cache) = (work.join("libutpx.so"), tempfile::tempdir()?);
    let mut unpack = on_old_glibc();
    unpack.arg("agent-path").env("UTPX_CACHE_DIR", cache.path()).env_remove("UTPX_AGENT");
    fs::write(&agent, fs::read(output(&mut unpack)?.trim_end())?)?;
    // The loader ignores a preload that it cannot load, so a bad setting shows that the agent ran.
    let mut preloaded = on_old_glibc();
    let said = preloaded.env("LD_PRELOAD", &agent).env("UTPX_MODE", "?").output()?.stderr;
    let said = String::from_utf8_lossy(&said);
    ensure!(
        said.starts_with("utpx: UTPX_MODE"),
        "the agent does not start on glibc {GLIBC}: {said}"
    );

    for file in [&command, &agent] {
        let bytes = fs::read(file)?;
        let elf = Elf::parse(&bytes).with_context(|| format!("cannot read {}", file.display()))?;
        let searched = [elf.rpaths, elf.runpaths].concat();
        ensure!(searched.is_empty(), "{} looks for libraries in {searched:?}", file.display());
    }
    Ok(Built { command, agent })
}
