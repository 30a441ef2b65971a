//! The agent's file, and the copy of it that a target loads.

use std::fs::{self, File};
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::{self, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{env, io};

use anyhow::{Context, anyhow, ensure};
use goblin::elf::Elf;
use goblin::elf::header::EM_X86_64;
use goblin::elf::program_header::PT_LOAD;
use goblin::elf64::header::Header;
use utpx_common::injection::{Arrival, MAGIC, REQUEST_SYMBOL, Request};

use super::Settings;
use super::error::{Result, refused};
use super::glibc::Version;
use crate::discover::AGENT_FILE_NAME;

/// Names the agent's file, where it is not installed with the command.
const VARIABLE: &str = "UTPX_AGENT";

/// The path of a file that the loader can load. It would skip another without a word.
pub fn find() -> anyhow::Result<PathBuf> {
    read().map(|(path, _)| path)
}

fn read() -> anyhow::Result<(PathBuf, Vec<u8>)> {
    let path = locate()?;
    let fits = |elf: Elf| elf.is_lib && elf.is_64 && elf.header.e_machine == EM_X86_64;
    let problem = match fs::read(&path) {
        Ok(bytes) if Elf::parse(&bytes).is_ok_and(fits) => return Ok((path, bytes)),
        Ok(_) => "not an x86-64 ELF shared object".to_owned(),
        Err(error) => error.to_string(),
    };
    let remedy = format!("set {VARIABLE} to the path of a readable {AGENT_FILE_NAME}");
    Err(anyhow!("cannot preload {}: {problem}; {remedy}", path.display()))
}

fn locate() -> anyhow::Result<PathBuf> {
    if let Some(path) = env::var_os(VARIABLE).filter(|value| !value.is_empty()) {
        let path = path::absolute(path)?;
        ensure!(
            path.is_file(),
            "{VARIABLE}: {} is not a file; set it to the path of {AGENT_FILE_NAME}",
            path.display()
        );
        return Ok(path);
    }
    let executable = env::current_exe().context("cannot find this executable")?;
    let dirs = executable.ancestors().skip(1).zip(["", "lib"]).map(|(dir, sub)| dir.join(sub));
    dirs.map(|dir| dir.join(AGENT_FILE_NAME)).find(|path| path.is_file()).with_context(|| {
        format!(
            "{AGENT_FILE_NAME} is neither beside {} nor in ../lib; build it with `cargo build \
             --release`, or set {VARIABLE} to its path",
            executable.display()
        )
    })
}

pub struct Agent {
    /// The part of the file that the loader uses.
    bytes: Vec<u8>,
    request: u64,
    oldest_glibc: Version,
}

impl Agent {
    /// It is read once, however many injections there are.
    pub fn load() -> Result<&'static Self> {
        static LOADED: Mutex<Option<&Agent>> = Mutex::new(None);
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let agent = loaded.map_or_else(|| Self::read().map(|it| &*Box::leak(Box::new(it))), Ok)?;
        Ok(loaded.insert(agent))
    }

    fn read() -> Result<Self> {
        let (path, bytes) = read().map_err(|error| refused!("{error:#}"))?;
        Self::parse(bytes).ok_or_else(|| {
            refused!("{} is not this version's agent; install the two together", path.display())
        })
    }

    fn parse(mut bytes: Vec<u8>) -> Option<Self> {
        let elf = Elf::parse(&bytes).ok()?;
        let name = |offset| elf.dynstrtab.get_at(offset);
        let symbol = elf.dynsyms.iter().find(|it| name(it.st_name) == Some(REQUEST_SYMBOL))?;
        let segments = || elf.program_headers.iter().filter(|it| it.p_type == PT_LOAD);
        let segment = segments().find(|it| it.vm_range().contains(&(symbol.st_value as usize)))?;
        let request = symbol.st_value - segment.p_vaddr + segment.p_offset;
        let len = segments().map(|it| it.file_range().end).max()?;
        let oldest_glibc = Version::needed_by(&elf);

        bytes.truncate(len);
        bytes.shrink_to_fit();
        let magic = bytes.get(request as usize..)?.get(..size_of::<Request>())?.first_chunk()?;
        if *magic != MAGIC.to_le_bytes() {
            return None;
        }
        // The sections were cut off.
        bytes[offset_of!(Header, e_shoff)..][..8].fill(0);
        bytes[offset_of!(Header, e_shnum)..][..4].fill(0);
        Some(Self { bytes, request, oldest_glibc })
    }

    pub fn check_glibc(&self, found: Option<Version>) -> Result<()> {
        let needed = self.oldest_glibc;
        let found = match found {
            Some(found) if found >= needed => return Ok(()),
            Some(found) => format!("its glibc is {found}"),
            None => "its glibc is too old to state its version".to_owned(),
        };
        Err(refused!(
            "{found}, and this build of the agent needs {needed}; build the agent on a system as \
             old as the program's"
        ))
    }

    pub fn copy_to(
        &self,
        file: &File,
        arrival: Arrival,
        descriptor: i32,
        settings: &Settings,
    ) -> io::Result<()> {
        let fill = |offset, bytes: &[u8]| file.write_all_at(bytes, self.request + offset as u64);
        file.write_all_at(&self.bytes, 0)?;
        fill(offset_of!(Request, arrival), &(arrival as u32).to_le_bytes())?;
        fill(offset_of!(Request, descriptor), &descriptor.to_le_bytes())?;
        fill(offset_of!(Request, settings), &settings.text())
    }
}
