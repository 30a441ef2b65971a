//! The agent's one library besides glibc. The loader would end a program in which it is missing or
//! too new, so that is checked first.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use goblin::elf::Elf;

use super::pending;
use crate::discover::{procfs, regular_file};
use crate::inject::error::{Result, refused};
use crate::inject::glibc::Version;
use crate::inject::remote::Remote;
use crate::text;

const NAME: &[u8] = b"libgcc_s.so.1";
const MAX_LEN: u64 = 16 << 20;

/// The thread is in the loader, which will look in `search_path` and then beside itself.
pub fn check(remote: &Remote<'_>, search_path: &[u8], glibc: Option<Version>) -> Result<()> {
    let tid = remote.tracee.tid;
    let regions = procfs::regions(tid).unwrap_or_default();
    let loader = regions.iter().find(|region| region.range.contains(&remote.registers.rip));
    // The kernel gives the path as the injector would write it, which in a `chroot` is longer.
    let root = fs::read_link(procfs::path(tid, "root")).unwrap_or_default();
    let beside = loader.and_then(|loader| loader.path.parent()).unwrap_or(Path::new("/"));
    let beside = Path::new("/").join(beside.strip_prefix(root).unwrap_or(beside));
    let searched = search_path.split(|byte| b":;".contains(byte)).filter(|it| !it.is_empty());
    for folder in searched.chain([beside.as_os_str().as_bytes()]) {
        let path = [folder, b"/", NAME].concat();
        if !remote.can_read(&path)? {
            continue;
        }
        return match needed_glibc(tid, &path) {
            Some(needed) if Some(needed) <= glibc => Ok(()),
            _ => Err(refused!(
                "the agent needs {}, which does not suit its glibc; replace that file",
                text::quote(&path)
            )),
        };
    }
    Err(refused!("it has no libgcc_s.so.1, which the agent needs; install that beside its libc"))
}

fn needed_glibc(tid: u32, path: &[u8]) -> Option<Version> {
    let file = pending::open(tid, libc::AT_FDCWD, path)?;
    let bytes = regular_file::read(&procfs::descriptor_path(&file), MAX_LEN).ok()?;
    Elf::parse(&bytes)
        .ok()
        .filter(|elf| elf.is_64 && elf.is_lib)
        .map(|elf| Version::needed_by(&elf))
}
