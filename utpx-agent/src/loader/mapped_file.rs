//! A library's file, mapped instead of read: it can exceed a gigabyte, of which few pages matter.
//!
//! The file has the bytes that a uprobe's breakpoint hides in memory, and the sections that are not
//! loaded. The kernel writes that breakpoint into every mapping that is neither shared nor
//! writable.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::ops::Deref;
use std::path::Path;
use std::ptr::NonNull;
use std::{io, slice};

use goblin::elf::section_header::SHT_NOBITS;
use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Shdr};
use nix::errno::Errno;
use nix::sys::mman::{MRemapFlags, MapFlags, ProtFlags, mmap, mprotect, mremap, munmap};
use utpx_mirror::addr::PAGE;

use super::{Origin, maps, with_objects};
use crate::sys;

/// It leads to the program's file even when that is deleted.
const OWN_PROGRAM: &str = "/proc/thread-self/exe";

pub struct MappedFile {
    at: NonNull<c_void>,
    len: usize,
}

impl MappedFile {
    pub fn open(path: &Path) -> io::Result<MappedFile> {
        let file = File::open(path)?;
        let len = file.metadata()?.len() as usize;
        let nonzero = len.try_into().map_err(|_| Errno::EINVAL)?;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let at =
            unsafe { mmap(None, nonzero, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, file, 0) }?;
        Ok(MappedFile { at, len })
    }

    /// The file of an object of the program's namespace, unless that has been unloaded.
    pub fn of_object(origin: &Origin) -> io::Result<MappedFile> {
        with_objects(|all| {
            if all.iter().any(|it| it.start() == origin.start && it.origin() == *origin) {
                // SAFETY: it is loaded, and stays so while the list is locked.
                unsafe { MappedFile::of_loaded(origin) }
            } else {
                Err(io::Error::other("it has been unloaded"))
            }
        })
    }

    /// The file of a loaded object, even if it has been moved or deleted.
    ///
    /// # Safety
    /// The object must stay loaded during the call.
    pub unsafe fn of_loaded(origin: &Origin) -> io::Result<MappedFile> {
        let mapping = maps::at(origin.start);
        let open = |path: &Path| {
            let file = Some(MappedFile::open(path)?).filter(|file| file.is_loaded_at(origin.start));
            file.ok_or_else(|| io::Error::other("another file has taken its place"))
        };
        let mut file = open(mapping.as_ref().map_or(&origin.name, |mapping| &mapping.path));
        if origin.name.as_os_str().is_empty() {
            file = file.or_else(|_| open(OWN_PROGRAM.as_ref()));
        }
        file.or_else(|error| match mapping {
            Some(mapping) if !mapping.is_writable => {
                MappedFile::duplicate(origin.start).map_err(|second| {
                    io::Error::other(format!(
                        "{error}, and its mapping cannot be duplicated: {second} (keep the file \
                         in place, or use Linux 5.13 or later)"
                    ))
                })
            }
            _ => Err(error),
        })
    }

    /// A path can lead elsewhere after a `chroot` or a mount, so the headers are compared.
    fn is_loaded_at(&self, start: u64) -> bool {
        let len = self.entries::<Elf64_Ehdr>(0, 1).next().map_or(0, |header| {
            header.e_phoff + u64::from(header.e_phnum) * size_of::<Elf64_Phdr>() as u64
        });
        // SAFETY: the first page of a loaded object is mapped, and readable.
        let loaded = unsafe { slice::from_raw_parts(start as *const u8, len.min(PAGE) as usize) };
        len > 0 && self.starts_with(loaded)
    }

    /// Maps a file that has no path, without privileges: this duplicates the mapping of its first
    /// page, and grows the duplicate to the length that the ELF headers give.
    fn duplicate(start: u64) -> io::Result<MappedFile> {
        let (len, flags) = (PAGE as usize, libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP);
        let flags = MRemapFlags::from_bits_retain(flags);
        // SAFETY: the old mapping stays. Its read-only page faults back in from the file.
        let at = unsafe { mremap(sys::non_null(start)?, len, len, flags, None) }?;
        let mut file = MappedFile { at, len };
        // SAFETY: the mapping is ours, and is never written to.
        unsafe { mprotect(at, len, sys::READ_WRITE) }?;
        let header = file.entries::<Elf64_Ehdr>(0, 1).next().expect("a page holds it");
        let (segments, sections) = (header.e_phnum.into(), header.e_shnum.into());
        file.grow(header.e_phoff + segments * size_of::<Elf64_Phdr>() as u64)?;
        file.grow(header.e_shoff + sections * size_of::<Elf64_Shdr>() as u64)?;
        let segments = file.entries::<Elf64_Phdr>(header.e_phoff, segments);
        let sections = file.entries::<Elf64_Shdr>(header.e_shoff, sections);
        let sections = sections.filter(|it| it.sh_type != SHT_NOBITS);
        let ends = sections.map(|it| it.sh_offset.saturating_add(it.sh_size));
        let end = ends.chain(segments.map(|it| it.p_offset + it.p_filesz)).fold(0, u64::max);
        file.grow(end)?;
        Ok(file)
    }

    fn grow(&mut self, len: u64) -> io::Result<()> {
        if len as usize > self.len {
            // SAFETY: the mapping is ours, and nothing borrows it.
            self.at = unsafe {
                mremap(self.at, self.len, len as usize, MRemapFlags::MREMAP_MAYMOVE, None)
            }?;
            self.len = len as usize;
        }
        let last_page = self.at.as_ptr() as u64 + (self.len as u64 - 1) / PAGE * PAGE;
        if sys::is_readable(last_page) { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    /// A table of ELF headers, as far as it lies in the file.
    fn entries<T: Copy>(&self, offset: u64, count: u64) -> impl Iterator<Item = T> {
        let table = self.get(offset as usize..).unwrap_or_default();
        // SAFETY: each piece is as long as a header, which is made of integers.
        let read = |bytes: &[u8]| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() };
        table.chunks_exact(size_of::<T>()).take(count as usize).map(read)
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping lives as long as `self`. The process runs this file's code, so it
        // already depends on nobody rewriting the file.
        unsafe { slice::from_raw_parts(self.at.as_ptr().cast(), self.len) }
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it is left.
        let _ = unsafe { munmap(self.at, self.len) };
    }
}
