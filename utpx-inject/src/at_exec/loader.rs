//! Recognises the dynamic loader's file.

use std::fs::File;
use std::os::unix::fs::FileExt;

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::header::ET_DYN;
use goblin::elf::program_header::PT_INTERP;
use goblin::elf::{Elf, ProgramHeader};

/// Linkers put the headers first.
const HEAD_LEN: usize = 16 << 10;

/// Whether it is an ELF shared object that names no loader, as the loader itself is.
pub fn is_own_loader(file: &File) -> bool {
    let mut head = vec![0; HEAD_LEN];
    let len = file.read_at(&mut head, 0).unwrap_or(0);
    let Ok(header) = Elf::parse_header(&head[..len]) else { return false };
    let layout = Ctx::new(Container::Big, Endian::Little);
    let segments =
        ProgramHeader::parse(&head[..len], header.e_phoff as usize, header.e_phnum.into(), layout);
    header.e_type == ET_DYN && segments.is_ok_and(|all| all.iter().all(|it| it.p_type != PT_INTERP))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loader_is_told_from_a_program() {
        let is_loader = |path| is_own_loader(&File::open(path).unwrap());
        assert_eq!(["/lib64/ld-linux-x86-64.so.2", "/bin/sh"].map(is_loader), [true, false]);
    }
}
