//! Keeps compiled test programs, and rebuilds one when anything under `tests/programs` is newer.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::SystemTime;
use std::{env, io};

use anyhow::{Context, Result, bail};

use crate::artifact::PROFILE_DIR;

/// Names a directory to compile into, in place of Cargo's.
pub const PROGRAMS_DIR: &str = "E2E_PROGRAMS_DIR";

pub fn programs_dir() -> PathBuf {
    Path::new(&env::var_os(PROGRAMS_DIR).unwrap_or_else(|| PROFILE_DIR.into())).join("programs")
}

pub fn sources() -> PathBuf {
    crate::workspace().join("tests/programs")
}

/// The file called `name` that `recipe` describes. If it is stale, `compiler` is asked for a
/// command that makes it, and is given a directory for any files of its own.
pub fn build(
    recipe: &impl Hash,
    name: &Path,
    compiler: impl FnOnce(&Path) -> Result<Command>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    let directory = programs_dir().join(format!("{:016x}", hasher.finish()));
    let path = directory.join(name);
    fs::create_dir_all(&directory)?;
    // The lock serialises builds of one program, in this process or across several.
    let lock = File::open(&directory)?;
    lock.lock()?;
    // Hundreds of tests may want one program, and would each compile it in vain.
    static FAILURES: Mutex<BTreeMap<PathBuf, String>> = Mutex::new(BTreeMap::new());
    if let Some(message) = FAILURES.lock().unwrap().get(&path) {
        bail!("{message}");
    }
    let built = fs::metadata(&path).and_then(|metadata| metadata.modified());
    if built.ok() < Some(last_change(&sources())?) {
        let staged = path.with_extension("new");
        let mut command = compiler(&directory)?;
        let result = command.arg("-o").arg(&staged).output();
        let result = result.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let messages = String::from_utf8_lossy(&result.stderr);
        if !result.status.success() {
            let message = format!("{} does not build:\n{messages}", name.display());
            FAILURES.lock().unwrap().insert(path, message.clone());
            bail!(message);
        }
        eprint!("{messages}");
        fs::rename(staged, &path)?;
    }
    Ok(path)
}

/// The files, with each directory replaced by the `.cpp` files in it.
pub fn expand(sources: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for source in sources {
        if source.is_dir() {
            files.extend(entries(source)?.into_iter().filter(|file| has_extension(file, "cpp")));
        } else {
            files.push(source.clone());
        }
    }
    Ok(files)
}

pub fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

fn entries(directory: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect()
}

fn last_change(path: &Path) -> io::Result<SystemTime> {
    let own = fs::metadata(path)?.modified()?;
    let inside = if path.is_dir() { entries(path)? } else { Vec::new() };
    inside.iter().try_fold(own, |latest, entry| Ok(latest.max(last_change(entry)?)))
}
