//! Parses program headers without parsing the rest of an ELF file.

use goblin::elf::{Elf, ProgramHeader};

use crate::arch::ELF_LAYOUT;

/// `start` is a prefix of the file that includes the program headers.
pub fn segments(start: &[u8]) -> Option<Vec<ProgramHeader>> {
    let header = Elf::parse_header(start).ok()?;
    ProgramHeader::parse(start, header.e_phoff as usize, header.e_phnum.into(), ELF_LAYOUT).ok()
}
