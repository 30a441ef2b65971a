//! An installed stack: how to build a program with it, and how to run one on it.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::Stack;
use crate::conda::Environment;

const DEBIAN_PREFIX: &str = "/usr";
const DEBIAN_LIB_DIR: &str = "/usr/lib/x86_64-linux-gnu";
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// An installed [`Stack`].
#[derive(Clone, Debug)]
pub struct Toolchain {
    /// ROCm 6's runtime. ROCm 5's is the system's.
    conda: Option<Environment>,
}

impl Toolchain {
    pub(crate) fn rocm5() -> Self {
        Self { conda: None }
    }

    pub(crate) fn rocm6(environment: Environment) -> Self {
        Self { conda: Some(environment) }
    }

    pub fn stack(&self) -> Stack {
        if self.conda.is_some() { Stack::Rocm6 } else { Stack::Rocm5 }
    }

    /// The compiler for `architectures` (such as `gfx90a:xnack-`), with optimisation and C++17.
    /// Add sources and `-o`. Every input is read as HIP, whatever its name ends in.
    pub fn compiler(&self, architectures: &[&str]) -> Command {
        let mut command = match &self.conda {
            None => {
                let mut hipcc = Command::new(Path::new(DEBIAN_PREFIX).join("bin/hipcc"));
                // Where CUDA is installed too, hipcc may otherwise choose nvcc.
                hipcc.env("HIP_PLATFORM", "amd");
                hipcc
            }
            Some(conda) => clang_19(&conda.lib_dir()),
        };
        command.args(architectures.iter().map(|name| format!("--offload-arch={name}")));
        command.args(["-O3", "-std=c++17", "-x", "hip"]);
        command
    }

    /// The variables with which a program runs on this stack's runtime. Libraries in the directories
    /// `first`, such as a simulated `libdrm_amdgpu.so.1`, replace the stack's own.
    pub fn runtime_env(&self, first: &[&Path]) -> Result<Vec<(&'static str, OsString)>> {
        let mut dirs: Vec<_> = first.iter().map(PathBuf::from).collect();
        if let Some(conda) = &self.conda {
            // The second has the newer libstdc++ that this runtime needs.
            dirs.extend([conda.links_dir(), conda.lib_dir()]);
        }
        let inherited = env::var_os(LIBRARY_PATH).filter(|path| !path.is_empty());
        dirs.extend(inherited.iter().flat_map(env::split_paths));
        let path = env::join_paths(dirs).context("a library directory has a colon in its name")?;
        Ok(vec![(LIBRARY_PATH, path)])
    }

    /// The runtime's `libamdhip64.so`.
    pub fn runtime_library(&self) -> PathBuf {
        let dir = self.conda.as_ref().map_or(DEBIAN_LIB_DIR.into(), Environment::links_dir);
        dir.join("libamdhip64.so")
    }

    /// The directory that holds `hsa/hsa.h`, in the version that the runtime was built with.
    pub fn hsa_include_dir(&self) -> PathBuf {
        self.conda.as_ref().map_or(Path::new(DEBIAN_PREFIX), Environment::prefix).join("include")
    }
}

/// Debian's clang with Debian's HIP headers, and the runtime and device libraries in `lib_dir`.
fn clang_19(lib_dir: &Path) -> Command {
    let joined = |flag: &str, dir: &Path| OsString::from_iter([flag.as_ref(), dir.as_os_str()]);
    let mut clang = Command::new(Path::new(DEBIAN_PREFIX).join("bin/clang++-19"));
    clang.arg(format!("--rocm-path={DEBIAN_PREFIX}"));
    clang.arg(joined("--rocm-device-lib-path=", &lib_dir.join("amdgcn/bitcode")));
    // A command that does not link would warn of these.
    clang.arg("--start-no-unused-arguments");
    clang.args([joined("-L", lib_dir), joined("-Wl,-rpath-link,", lib_dir)]);
    clang.arg("--end-no-unused-arguments");
    clang
}
