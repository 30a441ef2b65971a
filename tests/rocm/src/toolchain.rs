//! An installed stack: how to build a program with it, and how to run one on it.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::Stack;
use crate::conda::Environment;
use crate::sysroot::Sysroot;

const DEBIAN_PREFIX: &str = "/usr";
const DEBIAN_LIB_DIR: &str = "/usr/lib/x86_64-linux-gnu";
const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// An installed [`Stack`].
#[derive(Clone, Debug)]
pub struct Toolchain {
    location: Location,
}

#[derive(Clone, Debug)]
enum Location {
    System,
    Conda(Environment),
    Sysroot(Sysroot),
}

impl Toolchain {
    pub(crate) fn rocm5() -> Self {
        Self { location: Location::System }
    }

    pub(crate) fn rocm6(environment: Environment) -> Self {
        Self { location: Location::Conda(environment) }
    }

    pub(crate) fn rocm7(sysroot: Sysroot) -> Self {
        Self { location: Location::Sysroot(sysroot) }
    }

    pub fn stack(&self) -> Stack {
        match self.location {
            Location::System => Stack::Rocm5,
            Location::Conda(_) => Stack::Rocm6,
            Location::Sysroot(_) => Stack::Rocm7,
        }
    }

    /// The compiler for `architectures` (such as `gfx90a:xnack-`), with optimisation and C++17.
    /// Add sources and `-o`. Every input is read as HIP, whatever its name ends in.
    pub fn compiler(&self, architectures: &[&str]) -> Command {
        let mut command = match &self.location {
            Location::System => {
                let mut hipcc = Command::new(Path::new(DEBIAN_PREFIX).join("bin/hipcc"));
                // Where CUDA is installed too, hipcc may otherwise choose nvcc.
                hipcc.env("HIP_PLATFORM", "amd");
                hipcc
            }
            Location::Conda(conda) => clang_19(&conda.lib_dir()),
            Location::Sysroot(sysroot) => clang_in(sysroot),
        };
        command.args(architectures.iter().map(|name| format!("--offload-arch={name}")));
        command.args(["-O3", "-std=c++17", "-x", "hip"]);
        command
    }

    /// The variables with which a program runs on this stack's runtime. Libraries in the directories
    /// `first`, such as a simulated `libdrm_amdgpu.so.1`, replace the stack's own.
    pub fn runtime_env(&self, first: &[&Path]) -> Result<Vec<(&'static str, OsString)>> {
        let mut dirs: Vec<_> = first.iter().map(PathBuf::from).collect();
        match &self.location {
            Location::System => {}
            // The second has the newer libstdc++ that this runtime needs.
            Location::Conda(conda) => dirs.extend([conda.links_dir(), conda.lib_dir()]),
            Location::Sysroot(sysroot) => dirs.push(sysroot.drm_dir()),
        }
        let inherited = env::var_os(LIBRARY_PATH).filter(|path| !path.is_empty());
        dirs.extend(inherited.iter().flat_map(env::split_paths));
        let path = env::join_paths(dirs).context("a library directory has a colon in its name")?;
        Ok(vec![(LIBRARY_PATH, path)])
    }

    /// Changes a program that another compiler has built, so that it can load this stack's runtime.
    pub fn relink(&self, program: &Path) -> Result<()> {
        match &self.location {
            Location::System | Location::Conda(_) => Ok(()),
            Location::Sysroot(sysroot) => sysroot.relink(program),
        }
    }

    /// The runtime's `libamdhip64.so`.
    pub fn runtime_library(&self) -> PathBuf {
        let dir = match &self.location {
            Location::System => DEBIAN_LIB_DIR.into(),
            Location::Conda(conda) => conda.links_dir(),
            Location::Sysroot(sysroot) => sysroot.lib_dir(),
        };
        dir.join("libamdhip64.so")
    }

    /// The directory that holds the `hip/hip_runtime.h` that programs are built with.
    pub fn hip_include_dir(&self) -> PathBuf {
        match &self.location {
            Location::System | Location::Conda(_) => Path::new(DEBIAN_PREFIX).join("include"),
            Location::Sysroot(sysroot) => sysroot.prefix().join("include"),
        }
    }

    /// The compiler's flags that offload C++'s parallel algorithms. Only ROCm 7 has the headers.
    /// For a GPU without XNACK, add `--hipstdpar-interpose-alloc`.
    pub fn stdpar_flags(&self) -> Option<Vec<String>> {
        let Location::Sysroot(sysroot) = &self.location else { return None };
        let include = sysroot.prefix().join("include");
        let include = include.display();
        Some(vec![
            "--hipstdpar".into(),
            format!("--hipstdpar-path={include}/thrust/system/hip/hipstdpar"),
            format!("--hipstdpar-thrust-path={include}"),
            format!("--hipstdpar-prim-path={include}"),
        ])
    }
}

fn joined(flag: &str, path: &Path) -> OsString {
    OsString::from_iter([flag.as_ref(), path.as_os_str()])
}

/// The root's own clang. Its programs run on the root's loader and libraries.
fn clang_in(sysroot: &Sysroot) -> Command {
    let mut clang = Command::new(sysroot.llvm_bin_dir().join("clang++"));
    clang.args([joined("--sysroot=", sysroot.root()), joined("--hip-path=", &sysroot.prefix())]);
    clang.args(["--start-no-unused-arguments", "-fuse-ld=lld", "-Wl,--disable-new-dtags"]);
    clang.arg(joined("-Wl,--dynamic-linker=", &sysroot.loader()));
    clang.arg(joined("-Wl,-rpath,", &sysroot.lib_dir()));
    // Before ROCm 7, the runtime itself exports hipRTC.
    clang.arg("-Wl,--push-state,--as-needed,-lhiprtc,--pop-state");
    clang.arg("--end-no-unused-arguments");
    clang
}

/// Debian's clang with Debian's HIP headers, and the runtime and device libraries in `lib_dir`.
fn clang_19(lib_dir: &Path) -> Command {
    let mut clang = Command::new(Path::new(DEBIAN_PREFIX).join("bin/clang++-19"));
    clang.arg(format!("--rocm-path={DEBIAN_PREFIX}"));
    clang.arg(joined("--rocm-device-lib-path=", &lib_dir.join("amdgcn/bitcode")));
    // A command that does not link would warn of these.
    clang.arg("--start-no-unused-arguments");
    clang.args([joined("-L", lib_dir), joined("-Wl,-rpath-link,", lib_dir)]);
    clang.arg("--end-no-unused-arguments");
    clang
}
