//! The machine code of `hook::relay`, which jumps through a table indexed by its return address.

use utpx_common::injection::JUMP_LEN;

/// `pop r11; add r11, r11; add r11, [rip + 3]; jmp [r11]`, to be followed by the word that it adds.
/// Doubling puts the entries of the closest patches more than a word apart.
const RELAY: [u8; 15] =
    [0x41, 0x5b, 0x4d, 0x01, 0xdb, 0x4c, 0x03, 0x1d, 3, 0, 0, 0, 0x41, 0xff, 0x23];
pub const LEN: usize = RELAY.len() + size_of::<u64>();

/// The offset in the table of the entry for the patch at `patch`. `first` is the lowest patch.
pub fn entry_offset(first: u64, patch: u64) -> usize {
    2 * (patch - first) as usize
}

pub fn code(table: u64, first: u64) -> Vec<u8> {
    let addend = table.wrapping_sub(2 * (first + JUMP_LEN as u64));
    [&RELAY[..], &addend.to_le_bytes()].concat()
}
