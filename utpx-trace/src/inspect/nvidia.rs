//! Recognises files with NVIDIA GPU code, to explain why there is nothing to list.

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::header::EM_CUDA;
use goblin::elf::{Elf, SectionHeader};

const FATBIN_MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();
const SECTION: &[u8] = b".nv_fatbin\0";

/// Whether `file` is a fat binary, a cubin, or an ELF file that embeds them.
pub fn has_code(file: &[u8]) -> bool {
    file.starts_with(&FATBIN_MAGIC) || elf_has_code(file) == Some(true)
}

fn elf_has_code(file: &[u8]) -> Option<bool> {
    let header = Elf::parse_header(file).ok()?;
    if header.e_machine == EM_CUDA {
        return Some(true);
    }
    let (table, layout) = (header.e_shoff as usize, Ctx::new(Container::Big, Endian::Little));
    let sections = SectionHeader::parse(file, table, header.e_shnum.into(), layout).ok()?;
    let names = file.get(sections.get(usize::from(header.e_shstrndx))?.sh_offset as usize..)?;
    let mut names = sections.iter().filter_map(|section| names.get(section.sh_name..));
    Some(names.any(|name| name.starts_with(SECTION)))
}
