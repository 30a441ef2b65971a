//! Connects patches to their stubs when no page is free within a 32-bit jump of the library.
//!
//! Every patch is then a call to one short routine, the relay, in the padding at the end of one of
//! the library's own pages. It pops the return address, and uses it to look up the stub in a table.

#![allow(unsafe_code)]

use std::io;

use libc::{Elf64_Phdr, PF_W, PF_X};
use utpx_mirror::addr::PAGE;

use super::code;
use crate::arch::relay;
use crate::{loader, sanitizers};

const WORD: usize = size_of::<u64>();

/// Installs a relay for these pairs of patch and stub addresses, and returns its address.
///
/// # Safety
/// The patches must all be in one loaded library, which has no relay yet.
pub unsafe fn install(stubs: &[(u64, u64)]) -> io::Result<u64> {
    let patches = || stubs.iter().map(|(patch, _)| *patch);
    let (first, last) = (patches().min().unwrap_or(0), patches().max().unwrap_or(0));
    let (at, is_executable) = unused_bytes(&segments_around(first), relay::LEN as u64)
        .ok_or_else(|| io::Error::other("the addresses within 1 GiB are all in use"))?;

    // Only the pages with entries take memory.
    let table = vec![0u8; relay::entry_offset(first, last) + WORD];
    let table = sanitizers::leak(table.into_boxed_slice());
    for (patch, stub) in stubs {
        table[relay::entry_offset(first, *patch)..][..WORD].copy_from_slice(&stub.to_le_bytes());
    }
    let code = relay::code(table.as_ptr() as u64, first);
    // SAFETY: the page is read-only, and nothing uses these bytes of it.
    unsafe {
        if !is_executable {
            code::make_executable(at, 1)?;
        }
        code::Text::open().write(at, &code)?;
    }
    Ok(at)
}

/// Finds `len` bytes of padding between the end of a read-only segment and the end of its page,
/// executable if possible. Returns their address, and whether they are executable.
fn unused_bytes(segments: &[Elf64_Phdr], len: u64) -> Option<(u64, bool)> {
    let unused = segments.iter().filter(|it| it.p_flags & PF_W == 0).filter_map(|segment| {
        let end = segment.p_vaddr + segment.p_memsz;
        let rest = end..end.next_multiple_of(PAGE);
        let is_shared = segments.iter().any(|other| rest.contains(&other.p_vaddr));
        (rest.end - end >= len && !is_shared).then_some((end, segment.p_flags & PF_X != 0))
    });
    unused.max_by_key(|(_, is_executable)| *is_executable)
}

/// The segments of the loaded file that holds `address`, with their addresses in this process.
fn segments_around(address: u64) -> Vec<Elf64_Phdr> {
    loader::with_objects(|all| {
        let object = all.iter().find(|object| object.contains(address));
        object.map_or_else(Vec::new, |object| object.load_headers().collect())
    })
}

#[cfg(test)]
mod tests {
    use libc::{PF_R, PT_LOAD};

    use super::*;

    fn segment(p_vaddr: u64, p_memsz: u64, flags: u32) -> Elf64_Phdr {
        let (p_type, p_flags, p_filesz) = (PT_LOAD, PF_R | flags, p_memsz);
        let (p_offset, p_paddr, p_align) = (p_vaddr, p_vaddr, PAGE);
        Elf64_Phdr { p_type, p_flags, p_offset, p_vaddr, p_paddr, p_filesz, p_memsz, p_align }
    }

    #[test]
    fn the_relay_follows_the_code_or_else_read_only_data() {
        let library = |code_len| {
            [segment(0, 0x800, 0), segment(0x1000, code_len, PF_X), segment(0x2000, 0x10, PF_W)]
        };
        assert_eq!(unused_bytes(&library(0xf00), 23), Some((0x1f00, true)));
        assert_eq!(unused_bytes(&library(0xff0), 23), Some((0x800, false)));
        assert_eq!(unused_bytes(&library(0x1000)[1..], 23), None);
        assert_eq!(unused_bytes(&[segment(0, 0x100, PF_X), segment(0x110, 8, PF_W)], 23), None);
    }
}
