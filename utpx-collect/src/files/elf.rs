//! What the readers of x86-64 ELF files share.

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::{Elf, ProgramHeader};

pub const LAYOUT: Ctx = Ctx { container: Container::Big, le: Endian::Little };

/// `start` is as much of the file as holds the program headers.
pub fn segments(start: &[u8]) -> Option<Vec<ProgramHeader>> {
    let header = Elf::parse_header(start).ok()?;
    ProgramHeader::parse(start, header.e_phoff as usize, header.e_phnum.into(), LAYOUT).ok()
}
