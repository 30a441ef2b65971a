//! A loaded GPU library, and its functions as they are in its file.

use std::collections::HashMap;
use std::fmt;

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use utpx_common::api::Vendor;

use super::Error;
use crate::arch::detour::Function;
use crate::loader::{self, MappedFile, Object, Origin};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Library {
    pub vendor: Vendor,
    pub(super) base: u64,
    /// Whether it is in a `dlmopen` namespace, with its own libc.
    pub is_isolated: bool,
    origin: Origin,
}

/// A library's bytes, without any probe or patch.
pub struct Contents {
    file: MappedFile,
    base: u64,
}

impl Library {
    pub fn new(vendor: Vendor, object: &Object<'_>, is_isolated: bool) -> Library {
        Library { vendor, base: object.bias(), is_isolated, origin: object.origin() }
    }

    /// Keeps the library loaded permanently. This may take the loader's lock.
    pub fn keep_loaded(&self) {
        loader::keep_loaded(self.origin.start());
    }

    #[allow(unsafe_code)]
    pub(super) fn contents(&self) -> Result<Contents, Error> {
        // SAFETY: hooks are prepared only from code that the loader calls, which keeps the library
        // loaded.
        let file = unsafe { MappedFile::of_loaded(&self.origin) }.map_err(Error::Read)?;
        Ok(Contents { file, base: self.base })
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.origin.name())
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
