//! Compiles the HIP programs, libraries and modules under `tests/programs`.
//!
//! Reading HIP's headers is most of a compile, so sources share a translation unit where they can.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};

use crate::Hip;
use crate::cache::{self, sources};

pub struct HipProgram<'a> {
    hip: &'a Hip,
    recipe: Recipe,
}

#[derive(Hash)]
struct Recipe {
    name: PathBuf,
    /// The files and directories of the first translation unit.
    first_unit: Vec<PathBuf>,
    more_units: Vec<PathBuf>,
    architectures: Vec<String>,
    flags: Vec<String>,
}

impl<'a> HipProgram<'a> {
    pub(crate) fn new(hip: &'a Hip, source: &str) -> Self {
        let recipe = Recipe {
            name: Path::new(source).file_stem().expect("a source has a name").into(),
            first_unit: vec![sources().join(source)],
            more_units: Vec::new(),
            architectures: hip.architectures.clone(),
            flags: Vec::new(),
        };
        Self { hip, recipe }
    }

    /// What a case loads, by its file name:
    ///
    /// - `X.hsaco` is `kernels/X.h` as a bundle of code objects;
    /// - `X.elf` is the same as one bare code object;
    /// - `X.so` is `hip/X.hip` as a shared library.
    pub fn companion(hip: &'a Hip, name: &str) -> Result<Self> {
        let module = |stem| {
            Self::new(hip, &format!("kernels/{stem}.h")).flags([
                "--cuda-device-only",
                "-c",
                "-DKERNELS_ONLY",
            ])
        };
        let mut program = match name.split_once('.') {
            Some((stem, "hsaco")) => module(stem),
            Some((stem, "elf")) => module(stem).flags(["--no-gpu-bundle-output"]),
            Some((stem, "so")) => {
                Self::new(hip, &format!("hip/{stem}.hip")).flags(["-shared", "-fPIC"])
            }
            _ => bail!("{name} is neither a module nor a library"),
        };
        program.recipe.name = name.into();
        Ok(program)
    }

    /// Adds a file, or a directory's `.cpp` files, to the first translation unit.
    pub fn include(mut self, source: &str) -> Self {
        self.recipe.first_unit.push(sources().join(source));
        self
    }

    /// Adds a translation unit.
    pub fn unit(mut self, source: &str) -> Self {
        self.recipe.more_units.push(sources().join(source));
        self
    }

    /// Compiles for these, in place of the GPU that will run the program.
    pub fn architectures(mut self, names: &[&str]) -> Self {
        self.recipe.architectures = names.iter().map(ToString::to_string).collect();
        self
    }

    pub fn flags<'f>(mut self, flags: impl IntoIterator<Item = &'f str>) -> Self {
        self.recipe.flags.extend(flags.into_iter().map(String::from));
        self
    }

    pub fn build(&self) -> Result<PathBuf> {
        let key = (format!("{:?}", self.hip.compiler(&[])), &self.recipe);
        cache::build(&key, &self.recipe.name, |directory| self.compiler(directory))
    }

    fn compiler(&self, directory: &Path) -> Result<Command> {
        let Recipe { first_unit, more_units, architectures, flags, .. } = &self.recipe;
        let mut files = cache::expand(first_unit)?;
        files.sort();
        let includes = files.iter().map(|file| format!("#include \"{}\"\n", file.display()));
        let unit = directory.join("unit.hip");
        fs::write(&unit, includes.collect::<String>())?;

        let mut command = self.hip.compiler(architectures);
        // The simulator never runs the GPU's code. Unoptimised, that would ask for host services.
        command.arg(if self.hip.is_simulated() { "-O1" } else { "-O3" });
        command.args(["-std=c++20", "-Wall", "-Wextra", "-pthread"]).args(flags);
        command.args(["-x", "hip"]).arg(unit).args(more_units);
        Ok(command)
    }
}
