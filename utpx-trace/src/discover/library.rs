//! A GPU library's file, and where in it the probes go.
//!
//! The file may be any user's, and may be replaced at any time, so it is read within a limit and
//! always through one descriptor.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use goblin::elf::Elf;
use goblin::elf::header::EM_X86_64;
use goblin::elf::program_header::PT_LOAD;
use utpx_common::api::{SYMBOLS, Vendor};
use utpx_common::sites::{PROLOGUE_LEN, sites};

use super::procfs::descriptor_path;
use super::regular_file;

const MAX_FILE_SIZE: u64 = 1 << 30;

pub struct Library {
    handle: File,
    pub vendor: Vendor,
    pub id: FileId,
    /// Differs after the file is rewritten in place.
    pub version: (u64, i64, i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// A place for a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    /// An index into the API table.
    pub symbol: usize,
    /// From the start of the file.
    pub offset: u64,
}

impl Library {
    pub fn open(path: &Path, vendor: Vendor) -> io::Result<Self> {
        let (handle, meta) = regular_file::locate(path)?;
        let id = FileId { device: meta.dev(), inode: meta.ino() };
        Ok(Self { handle, vendor, id, version: (meta.size(), meta.mtime(), meta.mtime_nsec()) })
    }

    /// Names this very file, even one that is deleted or in another mount namespace.
    pub fn path(&self) -> PathBuf {
        descriptor_path(&self.handle)
    }

    /// One site for each function of the table that the file exports.
    pub fn sites(&self) -> Result<Vec<Site>> {
        find_sites(&regular_file::read(&self.path(), MAX_FILE_SIZE)?, self.vendor)
    }
}

fn find_sites(bytes: &[u8], vendor: Vendor) -> Result<Vec<Site>> {
    let elf = Elf::parse(bytes).context("not an ELF library")?;
    ensure!(elf.is_64 && elf.header.e_machine == EM_X86_64, "not an x86-64 library");
    let exports: HashMap<&str, u64> = elf
        .dynsyms
        .iter()
        .filter(|symbol| symbol.is_function() && symbol.st_shndx != 0)
        .filter_map(|symbol| Some((elf.dynstrtab.get_at(symbol.st_name)?, symbol.st_value)))
        .collect();
    let file_offset = |address: u64| {
        let segments = elf.program_headers.iter();
        segments.filter(|s| s.p_type == PT_LOAD && s.is_executable()).find_map(|segment| {
            let inside =
                address.checked_sub(segment.p_vaddr).filter(|&at| at < segment.p_filesz)?;
            segment.p_offset.checked_add(inside)
        })
    };

    let mut found: Vec<Site> = Vec::new();
    for (symbol, row) in SYMBOLS.iter().enumerate().filter(|(_, row)| row.vendor == vendor) {
        let Some(&address) = exports.get(row.name) else { continue };
        let (start, code) = file_offset(address)
            .and_then(|start| Some((start, bytes.get(start as usize..)?)))
            .with_context(|| format!("{} lies outside the file's code", row.name))?;
        let offset = start + sites(&code[..code.len().min(PROLOGUE_LEN)]).probe as u64;
        // Two probes on one function with two names would count each call twice.
        if found.iter().all(|site| site.offset != offset) {
            found.push(Site { symbol, offset });
        }
    }
    ensure!(!found.is_empty(), "it exports no function of {}", vendor.library());
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_no_gpu_library_is_an_error() {
        let program = std::fs::read("/bin/sh").unwrap();
        let error = find_sites(&program, Vendor::Cuda).unwrap_err();
        assert_eq!(error.to_string(), "it exports no function of libcuda.so");
        for len in [0, 3, 64, 1000, program.len() / 2] {
            assert!(find_sites(&program[..len], Vendor::Cuda).is_err(), "{len}");
        }
    }

    #[test]
    fn a_pipe_is_refused_without_waiting_for_a_writer() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("libcuda.so.1");
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(Library::open(&path, Vendor::Cuda).is_err());
    }
}
