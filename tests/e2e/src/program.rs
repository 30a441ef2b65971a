//! Compiles the C and C++ programs under `tests/programs` for the CUDA simulator.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::Artifact;
use crate::cache::{self, has_extension, sources};

/// A program, rebuilt when anything under `tests/programs` is newer than it.
///
/// It can include `<cuda.h>` and `<twin.h>`, and depends on `libcuda.so.1` if it calls it.
#[derive(Hash)]
pub struct Program {
    sources: Vec<PathBuf>,
    flags: Vec<String>,
}

impl Program {
    /// `source` is a file, or a directory whose `.cpp` files are all compiled.
    pub fn new(source: &str) -> Self {
        Self { sources: Vec::new(), flags: Vec::new() }.source(source)
    }

    /// A C++ program written against `shim/gpu.h`, with the driver API behind it.
    pub fn on_shim(source: &str) -> Self {
        Self::new(source).source("shim/driver.cpp")
    }

    pub fn source(mut self, source: &str) -> Self {
        self.sources.push(sources().join(source));
        self
    }

    pub fn flag(mut self, flag: &str) -> Self {
        self.flags.push(flag.to_owned());
        self
    }

    pub fn library(self) -> Self {
        self.flag("-shared").flag("-fPIC")
    }

    /// The executable, which is named after the first source.
    pub fn build(&self) -> Result<PathBuf> {
        let driver = Artifact::Simulator.build()?;
        let name = self.sources[0].file_stem().context("a source has no name")?;
        cache::build(self, name.as_ref(), |_| self.compiler(&driver))
    }

    fn compiler(&self, driver: &Path) -> Result<Command> {
        let files = cache::expand(&self.sources)?;
        let is_c = files.iter().all(|file| has_extension(file, "c"));
        let (compiler, standard) = if is_c { ("cc", "-std=gnu11") } else { ("c++", "-std=c++20") };
        let mut command = Command::new(compiler);
        command
            .args([standard, "-O1", "-Wall", "-Wextra", "-pthread", "-DGPU_SIM"])
            .args(["-I".as_ref(), sources().as_path(), "-I".as_ref(), &sources().join("sim")])
            .args(&files)
            .args(&self.flags)
            .args(["-Wl,--as-needed".as_ref(), driver, "-ldl".as_ref()]);
        Ok(command)
    }
}
