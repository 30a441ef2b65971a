//! Compiles the programs under `tests/programs` for the simulator.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{env, io};

use anyhow::{Context, Result, ensure};

use crate::Artifact;
use crate::artifact::PROFILE_DIR;

/// Names a folder to compile into, in place of Cargo's.
pub const PROGRAMS_DIR: &str = "E2E_PROGRAMS_DIR";

/// A program, rebuilt when anything under `tests/programs` is newer than it.
///
/// It can include `<cuda.h>` and `<twin.h>`, and depends on `libcuda.so.1` if it calls it.
#[derive(Hash)]
pub struct Program {
    sources: Vec<PathBuf>,
    flags: Vec<String>,
}

impl Program {
    /// `source` is a file, or a folder whose `.cpp` files are all compiled.
    pub fn new(source: &str) -> Self {
        Self { sources: Vec::new(), flags: Vec::new() }.source(source)
    }

    /// A C++ program written against `shim/gpu.h`, with the driver API behind it.
    pub fn on_shim(source: &str) -> Self {
        Self::new(source).source("shim/driver.cpp")
    }

    pub fn source(mut self, source: &str) -> Self {
        self.sources.push(root().join(source));
        self
    }

    pub fn flag(mut self, flag: &str) -> Self {
        self.flags.push(flag.to_owned());
        self
    }

    /// The executable, which is named after the first source.
    pub fn build(&self) -> Result<PathBuf> {
        let driver = Artifact::Simulator.build()?;
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        let parent = env::var_os(PROGRAMS_DIR).unwrap_or_else(|| PROFILE_DIR.into());
        let folder = Path::new(&parent).join(format!("programs/{:016x}", hasher.finish()));
        let path = folder.join(self.sources[0].file_stem().context("a source has no name")?);
        fs::create_dir_all(&folder)?;
        // Tests that want the same program take turns, in this process or across several.
        let turn = File::open(&folder)?;
        turn.lock()?;
        let built = fs::metadata(&path).and_then(|metadata| metadata.modified());
        if built.ok() < Some(last_change(&root())?) {
            let staged = path.with_extension("new");
            self.compile(&driver, &staged)?;
            fs::rename(staged, &path)?;
        }
        Ok(path)
    }

    fn compile(&self, driver: &Path, output: &Path) -> Result<()> {
        let files = self.files()?;
        let is_c = files.iter().all(|file| has_extension(file, "c"));
        let (compiler, standard) = if is_c { ("cc", "-std=gnu11") } else { ("c++", "-std=c++20") };
        let result = Command::new(compiler)
            .args([standard, "-O1", "-Wall", "-Wextra", "-pthread", "-DGPU_SIM"])
            .args(["-I".as_ref(), root().as_path(), "-I".as_ref(), &root().join("sim")])
            .args(&files)
            .args(&self.flags)
            .args(["-Wl,--as-needed".as_ref(), driver, "-ldl".as_ref(), "-o".as_ref(), output])
            .output()
            .with_context(|| format!("cannot run {compiler}; install build-essential"))?;
        let messages = String::from_utf8_lossy(&result.stderr);
        ensure!(result.status.success(), "{} does not build:\n{messages}", files[0].display());
        eprint!("{messages}");
        Ok(())
    }

    fn files(&self) -> io::Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for source in &self.sources {
            if source.is_dir() {
                files.extend(entries(source)?.into_iter().filter(|f| has_extension(f, "cpp")));
            } else {
                files.push(source.clone());
            }
        }
        Ok(files)
    }
}

fn root() -> PathBuf {
    crate::workspace().join("tests/programs")
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn last_change(path: &Path) -> io::Result<SystemTime> {
    let own = fs::metadata(path)?.modified()?;
    let inside = if path.is_dir() { entries(path)? } else { Vec::new() };
    inside.iter().try_fold(own, |latest, entry| Ok(latest.max(last_change(entry)?)))
}
