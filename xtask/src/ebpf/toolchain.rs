//! Installs the two things that a BPF build needs beyond stable Rust: `bpf-linker`, on the
//! compiler's own LLVM, and the source of `core`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{output, run};

const LINKER_VERSION: &str = "0.13.0";
const LIBRARY_SOURCE: &str = "lib/rustlib/src/rust/library";

pub struct Toolchain {
    pub linker: PathBuf,
    /// Set when the standard library's source is not where cargo looks for it.
    pub library_source: Option<PathBuf>,
}

impl Toolchain {
    /// Installs what is missing under `dir`, apart for each version of the compiler.
    pub fn install(dir: &Path) -> Result<Self> {
        let sysroot = PathBuf::from(rustc(&["--print", "sysroot"])?.trim_end());
        let versions = rustc(&["--version", "--verbose"])?;
        let version = |label: &str| {
            let found = versions.lines().find_map(|line| line.strip_prefix(label));
            found.with_context(|| format!("rustc does not print its `{label}`"))
        };
        let (rust, llvm) = (version("release: ")?, version("LLVM version: ")?);
        let llvm_major = llvm.split_once('.').map_or(llvm, |(major, _)| major);
        let dir = dir.join(format!("tools-{rust}"));
        Ok(Self {
            linker: linker(&dir.join("bpf-linker"), &sysroot, llvm_major)?,
            library_source: library_source(&dir.join("rust-src"), &sysroot, rust)?,
        })
    }
}

fn linker(prefix: &Path, sysroot: &Path, llvm_major: &str) -> Result<PathBuf> {
    let linker = prefix.join("bin/bpf-linker");
    if linker.exists() {
        return Ok(linker);
    }
    let stem = format!("libLLVM.so.{llvm_major}");
    let llvm = fs::read_dir(sysroot.join("lib"))?
        .flatten()
        .find(|entry| entry.file_name().to_string_lossy().starts_with(&stem))
        .with_context(|| format!("{} has no {stem}; use Rust from rustup", sysroot.display()))?;
    let lib = prefix.join("lib");
    if lib.exists() {
        fs::remove_dir_all(&lib)?;
    }
    fs::create_dir_all(&lib)?;
    for name in [llvm.file_name(), "libLLVM.so".into()] {
        symlink(llvm.path(), lib.join(name))?;
    }
    run(Command::new("cargo")
        .args(["install", "bpf-linker", "--version", LINKER_VERSION, "--locked", "--debug"])
        .args(["--no-default-features", "--features", &format!("llvm-{llvm_major}"), "--root"])
        .arg(prefix)
        .env("LLVM_PREFIX", prefix)
        .env_remove("CARGO_TARGET_DIR"))?;
    Ok(linker)
}

fn library_source(prefix: &Path, sysroot: &Path, rust: &str) -> Result<Option<PathBuf>> {
    let own = prefix.join(LIBRARY_SOURCE);
    if own.exists() {
        return Ok(Some(own));
    }
    if !sysroot.join(LIBRARY_SOURCE).exists() {
        // Whether rustup worked shows in the sysroot, which may not be one that it manages.
        let _ = run(Command::new("rustup").args(["component", "add", "rust-src"]));
    }
    if sysroot.join(LIBRARY_SOURCE).exists() {
        return Ok(None);
    }
    rocm::conda_create(prefix, &["--no-deps", &format!("rust-src={rust}")])
        .context("neither rustup nor conda could install rust-src; install it by hand")?;
    Ok(Some(own))
}

fn rustc(args: &[&str]) -> Result<String> {
    output(Command::new("rustc").args(args))
}
