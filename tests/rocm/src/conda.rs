//! The ROCm 6.3 runtime and device libraries, as a conda environment in the cache.
//!
//! A marker file is written last, so an interrupted install is never used.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::cache::cache_dir;
use crate::process::{run, succeeds};

const PACKAGES: [&str; 2] = ["hip-runtime-amd=6.3.3", "rocm-device-libs=6.4.3"];
const LINKED: [&str; 3] = ["libamdhip64.", "libhiprtc.", "libhsa-runtime64."];
const INSTALLERS: [&str; 3] = ["micromamba", "mamba", "conda"];

/// Makes an environment of conda-forge's packages, in place of whatever is at `prefix`. `words` are
/// the packages, and any option.
pub fn create(prefix: &Path, words: &[&str]) -> Result<()> {
    let (names, shown) = (words.join(" "), prefix.display());
    let installer = INSTALLERS
        .into_iter()
        .find(|installer| succeeds(Command::new(installer).arg("--version")))
        .with_context(|| format!("it takes {names}; put micromamba, mamba or conda on PATH"))?;
    eprintln!("conda: installing {names} in {shown}");
    if prefix.exists() {
        fs::remove_dir_all(prefix).with_context(|| format!("cannot clear {shown}"))?;
    }
    run(Command::new(installer)
        .args(["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"])
        .arg("--prefix")
        .arg(prefix)
        .args(words))
}

#[derive(Clone, Debug)]
pub struct Environment {
    prefix: PathBuf,
}

impl Environment {
    pub fn in_cache() -> Result<Self> {
        // Named after the versions, so that a change of them installs afresh.
        Ok(Self { prefix: cache_dir()?.join(PACKAGES.join("_").replace('=', "-")) })
    }

    pub fn prefix(&self) -> &Path {
        &self.prefix
    }

    pub fn lib_dir(&self) -> PathBuf {
        self.prefix.join("lib")
    }

    /// Links to the HIP and HSA runtimes under each of their names, and to nothing else.
    ///
    /// They have an RPATH of `$ORIGIN`, which outranks `LD_LIBRARY_PATH`. Loaded from
    /// [`Self::lib_dir`], they would always take the real `libdrm_amdgpu` beside them.
    pub fn links_dir(&self) -> PathBuf {
        self.prefix.join("runtime-links")
    }

    pub fn is_complete(&self) -> bool {
        self.marker().exists() && self.links_dir().exists()
    }

    /// Creates the environment unless it is complete. The caller holds the cache's lock.
    pub fn install(&self) -> Result<()> {
        if self.is_complete() {
            return Ok(());
        }
        create(&self.prefix, &PACKAGES)?;
        self.link_runtimes()
            .and_then(|()| fs::write(self.marker(), ""))
            .with_context(|| format!("cannot write in {}", self.prefix.display()))
    }

    fn link_runtimes(&self) -> std::io::Result<()> {
        let links = self.links_dir();
        fs::create_dir(&links)?;
        for library in fs::read_dir(self.lib_dir())? {
            let library = library?;
            let name = library.file_name().to_string_lossy().into_owned();
            if LINKED.iter().any(|prefix| name.starts_with(prefix)) {
                symlink(library.path(), links.join(name))?;
            }
        }
        Ok(())
    }

    fn marker(&self) -> PathBuf {
        self.prefix.join("complete")
    }
}
