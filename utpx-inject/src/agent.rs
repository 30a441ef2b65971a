//! The copy of the agent that a target loads.

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use goblin::elf64::header::Header;
use utpx_common::injection::{Arrival, MAGIC, REQUEST_SYMBOL, Request};
use utpx_linux::procfs::without_deleted;
use utpx_model::AGENT_FILE_NAME;

use crate::Settings;
use crate::error::{Result, refused};
use crate::glibc::Version;

/// The bytes of `libutpx.so`, and its path unless it is embedded in the command.
pub struct AgentImage {
    pub path: Option<PathBuf>,
    pub bytes: Vec<u8>,
}

/// Finds the agent. The error is a message for the user.
pub type AgentSource = fn() -> std::result::Result<AgentImage, String>;

/// Whether `path`, as the kernel prints it, has the agent's file name.
pub fn is_agent(path: &Path) -> bool {
    without_deleted(path).ends_with(AGENT_FILE_NAME)
}

pub struct Agent {
    /// The part of the file that the loader uses.
    bytes: Vec<u8>,
    request: u64,
    oldest_glibc: Version,
}

impl Agent {
    /// It is read once, however many injections there are.
    pub fn load(source: AgentSource) -> Result<&'static Self> {
        static LOADED: Mutex<Option<&Agent>> = Mutex::new(None);
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let agent =
            loaded.map_or_else(|| Self::read(source).map(|it| &*Box::leak(Box::new(it))), Ok)?;
        Ok(loaded.insert(agent))
    }

    fn read(source: AgentSource) -> Result<Self> {
        let AgentImage { path, bytes } = source().map_err(|why| refused!("{why}"))?;
        Self::parse(bytes).ok_or_else(|| {
            let path = path.unwrap_or_default();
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
            "{found}, and this build of the agent needs {needed}; use a package or the tarball of \
             utpx, which need 2.28"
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
