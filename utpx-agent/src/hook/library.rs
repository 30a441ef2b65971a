//! The GPU libraries that are loaded, and their functions as their files have them.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use utpx_common::api::Vendor;

use super::{Error, MappedFile};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Library {
    pub vendor: Vendor,
    pub path: PathBuf,
    pub base: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Function<'file> {
    pub address: u64,
    pub code: &'file [u8],
}

/// A library's bytes, without any probe or patch.
pub struct Contents {
    file: MappedFile,
    base: u64,
}

impl Library {
    pub fn loaded() -> Vec<Library> {
        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            found: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader passes a valid record with a C string, and the vector below.
            let (base, name, found) = unsafe {
                let found = &mut *found.cast::<Vec<Library>>();
                ((*info).dlpi_addr, CStr::from_ptr((*info).dlpi_name), found)
            };
            let path = Path::new(OsStr::from_bytes(name.to_bytes()));
            let vendor = path.file_name().and_then(|name| Vendor::of_file_name(name.as_bytes()));
            found.extend(vendor.map(|vendor| Library { vendor, path: path.to_owned(), base }));
            0
        }

        let mut found = Vec::<Library>::new();
        // SAFETY: `visit` takes the pointer as this type, and does not keep it.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
        found
    }

    /// Whether two addresses lie in the same loaded file.
    pub fn same_object(a: usize, b: usize) -> bool {
        let base = |address| {
            let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
            // SAFETY: `dladdr` takes any address, and all zeros is a valid record.
            unsafe {
                libc::dladdr(address as *const c_void, info.as_mut_ptr());
                info.assume_init().dli_fbase
            }
        };
        base(a) == base(b)
    }

    /// Keeps the library loaded for good. This takes the loader's lock.
    pub fn pin(&self) {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: the library is loaded already, so no initialiser runs.
        drop(unsafe { libloading::os::unix::Library::open(Some(&self.path), flags) });
    }

    pub(super) fn contents(&self) -> Result<Contents, Error> {
        Ok(Contents { file: MappedFile::open(&self.path).map_err(Error::Read)?, base: self.base })
    }
}

impl Contents {
    pub fn functions(&self) -> Result<HashMap<&str, Function<'_>>, Error> {
        let file: &[u8] = &self.file;
        let elf = Elf::parse(file)?;
        let text =
            || elf.program_headers.iter().filter(|it| it.p_type == PT_LOAD && it.is_executable());
        let defined =
            elf.dynsyms.iter().filter(|symbol| symbol.is_function() && symbol.st_shndx != 0);
        let functions = defined.filter_map(|symbol| {
            let segment = text().find(|it| it.vm_range().contains(&(symbol.st_value as usize)))?;
            let offset = (symbol.st_value - segment.p_vaddr + segment.p_offset) as usize;
            let code = file.get(offset..)?.get(..symbol.st_size as usize)?;
            let function = Function { address: self.base.wrapping_add(symbol.st_value), code };
            Some((elf.dynstrtab.get_at(symbol.st_name)?, function))
        });
        Ok(functions.collect())
    }
}
