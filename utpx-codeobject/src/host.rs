//! Where a host program keeps its GPU code: the `.hip_fatbin` section.

use goblin::elf::section_header::{SHN_XINDEX, SHT_NOBITS};

use crate::format::Format;
use crate::source::{Reader, Source, to_usize};
use crate::{Error, elf};

/// The location of `.hip_fatbin` in a host ELF, from the section table. The file may be shorter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FatbinSection {
    /// In the file.
    pub offset: usize,
    /// In memory, before the load bias is added.
    pub address: u64,
    pub len: usize,
}

/// Finds `.hip_fatbin`, reading only the file's header, section table and section names.
/// `read(offset, len)` returns those bytes of the file, or `None` if it cannot.
///
/// A file without the section gives [`Error::NoDeviceCode`].
pub fn fatbin_section<B: AsRef<[u8]>>(
    read: impl FnMut(usize, usize) -> Option<B>,
) -> Result<FatbinSection, Error> {
    find_fatbin(&mut Reader { read, limit: isize::MAX.unsigned_abs() })
}

pub(crate) fn find_fatbin(source: &mut impl Source) -> Result<FatbinSection, Error> {
    const NAME: &[u8; 12] = b".hip_fatbin\0";
    const WHAT: &str = "the table of ELF section names";
    if Format::of(source)? != Format::Elf {
        return Err(Error::Unrecognized);
    }
    let header = elf::header(source)?;
    let sections = elf::sections(source, &header)?;
    let first = sections.first().ok_or(Error::NoDeviceCode)?;
    let index = match u32::from(header.e_shstrndx) {
        SHN_XINDEX => first.sh_link,
        index => index,
    };
    let names = sections.get(to_usize(index.into()));
    let names = names.ok_or_else(|| Error::corrupt(WHAT, "there is no such section"))?;

    for section in &sections {
        let fits = section.sh_name.saturating_add(NAME.len()) <= to_usize(names.sh_size);
        let name_at = to_usize(names.sh_offset).saturating_add(section.sh_name);
        if !fits || &source.array(name_at, WHAT)? != NAME {
            continue;
        }
        if section.sh_type == SHT_NOBITS {
            let what = "a .hip_fatbin section without contents (HIPK, or a debug file)";
            return Err(Error::Unsupported(what.into()));
        }
        let (offset, len) = (to_usize(section.sh_offset), to_usize(section.sh_size));
        return Ok(FatbinSection { offset, address: section.sh_addr, len });
    }
    Err(Error::NoDeviceCode)
}
