//! Finds the agent's library: the one that `UTPX_AGENT` names, one that is installed beside the
//! command, or else the copy that is embedded in it.
//!
//! The dynamic loader skips a preload that it cannot map, and the program then runs without the
//! agent. So a path is returned only for a file that the loader can map.

mod cache;
mod preload;
mod trust;

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, anyhow, ensure};
use goblin::elf::Elf;
use goblin::elf::header::EM_X86_64;
use nix::sys::statvfs::{FsFlags, statvfs};
use utpx_inject::AgentImage;
use utpx_model::AGENT_FILE_NAME;

use self::cache::Cache;
pub use self::preload::{is_split, preload, preload_none};

const VARIABLE: &str = "UTPX_AGENT";
/// Made by `build.rs`.
static EMBEDDED: &[u8] = include_bytes!(env!("AGENT_FILE"));
const EMBEDDED_DIRECTORY: &str = concat!("agent-", env!("AGENT_HASH"));

pub struct AgentFile {
    /// `None` for the embedded copy.
    path: Option<PathBuf>,
    bytes: Cow<'static, [u8]>,
}

impl AgentFile {
    /// Writes nothing.
    pub fn find() -> Result<Self> {
        let Some(path) = from_variable()?.or_else(installed) else {
            return Ok(Self { path: None, bytes: EMBEDDED.into() });
        };
        let problem = match fs::read(&path) {
            Ok(bytes) => match defect(&bytes) {
                None => return Ok(Self { path: Some(path), bytes: bytes.into() }),
                Some(defect) => defect.to_owned(),
            },
            Err(error) => error.to_string(),
        };
        let remedy = format!("set {VARIABLE} to the path of a readable {AGENT_FILE_NAME}");
        Err(anyhow!("cannot preload {}: {problem}; {remedy}", path.display()))
    }

    pub fn is_embedded(&self) -> bool {
        self.path.is_none()
    }

    /// The path to preload. The embedded copy may not have been unpacked there yet.
    pub fn preload_path(&self) -> Result<PathBuf> {
        let Some(path) = &self.path else {
            return Ok(Cache::choose()?.path(EMBEDDED_DIRECTORY));
        };
        ensure!(
            !is_noexec(path),
            "cannot preload {}: its filesystem is mounted noexec; copy it to another, and set \
             {VARIABLE} to the copy",
            path.display()
        );
        Ok(path.clone())
    }

    /// The path to preload, after unpacking the embedded copy if that is the one in use.
    pub fn unpack(&self) -> Result<PathBuf> {
        match self.path {
            Some(_) => self.preload_path(),
            None => Cache::choose()?.store(EMBEDDED_DIRECTORY, &self.bytes),
        }
    }
}

/// The agent, for injection.
pub fn image() -> Result<AgentImage, String> {
    let AgentFile { path, bytes } = AgentFile::find().map_err(|error| format!("{error:#}"))?;
    Ok(AgentImage { path, bytes: bytes.into_owned() })
}

fn defect(bytes: &[u8]) -> Option<&'static str> {
    let fits = |elf: &Elf| elf.is_lib && elf.is_64 && elf.header.e_machine == EM_X86_64;
    let Some(elf) = Elf::parse(bytes).ok().filter(fits) else {
        return Some("not an x86-64 ELF shared object");
    };
    let mut names = elf.dynsyms.iter().filter_map(|it| elf.dynstrtab.get_at(it.st_name));
    (!names.any(|name| name == "utpx_api_version")).then_some("it is another library")
}

fn from_variable() -> Result<Option<PathBuf>> {
    let Some(path) = variable(VARIABLE) else { return Ok(None) };
    let path = path::absolute(path)?;
    ensure!(
        path.is_file(),
        "{VARIABLE}: {} is not a file; set it to the path of {AGENT_FILE_NAME}",
        path.display()
    );
    Ok(Some(path))
}

fn installed() -> Option<PathBuf> {
    let executable = env::current_exe().ok()?;
    let beside = executable.parent()?;
    let libraries = beside.parent().into_iter().flat_map(|it| [it.join("lib"), it.join("lib64")]);
    let directories = [beside.to_owned()].into_iter().chain(libraries);
    let mut paths = directories.map(|directory| directory.join(AGENT_FILE_NAME));
    paths.find(|path| path.is_file() && trust::has_trusted_owner(path, &executable))
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn is_noexec(path: &Path) -> bool {
    statvfs(path).is_ok_and(|filesystem| filesystem.flags().contains(FsFlags::ST_NOEXEC))
}
