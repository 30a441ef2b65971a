//! The headers of a 64-bit little-endian ELF file, host or GPU.
//!
//! Only the tables are read. goblin's whole-file parser would also load symbols and relocations,
//! and needs the file in one piece.

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::header::{EI_CLASS, EI_DATA, ELFCLASS64, ELFDATA2LSB, EM_AMDGPU, SIZEOF_IDENT};
use goblin::elf::{Header, ProgramHeader, SectionHeader};
use goblin::elf64::header::SIZEOF_EHDR;
use goblin::elf64::program_header::SIZEOF_PHDR;
use goblin::elf64::section_header::{SHT_NOBITS, SHT_NULL, SIZEOF_SHDR};

use crate::Error;
use crate::limits::{MAX_SECTIONS, within};
use crate::source::{Source, to_usize};

const CONTEXT: Ctx = Ctx { container: Container::Big, le: Endian::Little };

pub fn header(source: &mut impl Source) -> Result<Header, Error> {
    const WHAT: &str = "the ELF header";
    let ident: [u8; SIZEOF_IDENT] = source.array(0, WHAT)?;
    if ident[EI_CLASS] != ELFCLASS64 || ident[EI_DATA] != ELFDATA2LSB {
        return Err(Error::Unrecognized);
    }
    let bytes: [u8; SIZEOF_EHDR] = source.array(0, WHAT)?;
    goblin::elf::Elf::parse_header(&bytes).map_err(|error| Error::corrupt(WHAT, error))
}

/// Like [`header`], but accepts only a code object.
pub fn gpu_header(source: &mut impl Source) -> Result<Header, Error> {
    let header = header(source)?;
    match header.e_machine {
        EM_AMDGPU => Ok(header),
        other => Err(Error::Unsupported(format!("a code object for ELF machine {other}"))),
    }
}

pub fn segments(source: &mut impl Source, header: &Header) -> Result<Vec<ProgramHeader>, Error> {
    const WHAT: &str = "the ELF program header table";
    let count = usize::from(header.e_phnum);
    if count == 0 {
        return Ok(Vec::new());
    }
    check_row_len(WHAT, header.e_phentsize, SIZEOF_PHDR)?;
    let table = source.read(to_usize(header.e_phoff), count.saturating_mul(SIZEOF_PHDR), WHAT)?;
    ProgramHeader::parse(table.as_ref(), 0, count, CONTEXT).map_err(|e| Error::corrupt(WHAT, e))
}

pub fn sections(source: &mut impl Source, header: &Header) -> Result<Vec<SectionHeader>, Error> {
    const WHAT: &str = "the ELF section table";
    if header.e_shoff == 0 {
        return Ok(Vec::new());
    }
    check_row_len(WHAT, header.e_shentsize, SIZEOF_SHDR)?;
    let mut rows = |count: usize| {
        let table =
            source.read(to_usize(header.e_shoff), count.saturating_mul(SIZEOF_SHDR), WHAT)?;
        SectionHeader::parse_from(table.as_ref(), 0, count, CONTEXT)
            .map_err(|error| Error::corrupt(WHAT, error))
    };
    let count = match header.e_shnum {
        // A count too large for the header is kept in the first section header.
        0 => rows(1)?.first().map_or(0, |first| to_usize(first.sh_size)),
        count => count.into(),
    };
    rows(within(MAX_SECTIONS, "the number of ELF sections", count)?)
}

/// The end offset of the last thing that the headers refer to.
pub fn len(source: &mut impl Source, header: &Header) -> Result<usize, Error> {
    let segments = segments(source, header)?;
    let sections = sections(source, header)?;
    let tables = [
        (header.e_phoff, segments.len().saturating_mul(SIZEOF_PHDR)),
        (header.e_shoff, sections.len().saturating_mul(SIZEOF_SHDR)),
    ];
    let stored = sections.iter().filter(|s| ![SHT_NULL, SHT_NOBITS].contains(&s.sh_type));
    let end = tables
        .into_iter()
        .chain(segments.iter().map(|segment| (segment.p_offset, to_usize(segment.p_filesz))))
        .chain(stored.map(|section| (section.sh_offset, to_usize(section.sh_size))))
        .filter(|&(_, len)| len > 0)
        .map(|(offset, len)| to_usize(offset).saturating_add(len))
        .fold(SIZEOF_EHDR, usize::max);
    Ok(end)
}

fn check_row_len(what: &'static str, found: u16, expected: usize) -> Result<(), Error> {
    if usize::from(found) == expected {
        return Ok(());
    }
    Err(Error::corrupt(what, format!("its rows are {found} bytes long, not {expected}")))
}
