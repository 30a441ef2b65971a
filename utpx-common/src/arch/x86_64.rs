//! Recognises the few x86-64 instructions that GPU libraries' prologues are made of.
//!
//! Each function matches at the start of `code`, which may be cut short anywhere.

/// The length of `jmp rel32`, which is what the agent patches a function with.
pub const JUMP_LEN: usize = 5;
/// How far that jump reaches, in either direction.
pub const JUMP_RANGE: u64 = 1 << 31;

/// `int3`, which the kernel writes over a probed instruction's first byte.
pub const BREAKPOINT: u8 = 0xcc;

/// The stack space that a return address or a saved register takes.
pub const STACK_SLOT: u32 = 8;

/// The length of a leading `endbr64`, or zero.
pub fn landing_pad_len(code: &[u8]) -> usize {
    if code.starts_with(&[0xf3, 0x0f, 0x1e, 0xfa]) { 4 } else { 0 }
}

/// The length of `push rbp; mov rbp, rsp`.
pub fn frame_setup_len(code: &[u8]) -> Option<usize> {
    code.starts_with(&[0x55, 0x48, 0x89, 0xe5]).then_some(4)
}

/// The length of `jmp [rip + x]`. Only its opcode is checked.
pub fn indirect_jump_len(code: &[u8]) -> Option<usize> {
    code.starts_with(&[0xff, 0x25]).then_some(6)
}

/// The length of an instruction that only lowers the stack pointer, and by how many bytes it does.
pub fn stack_growth(code: &[u8]) -> Option<(usize, u32)> {
    match *code {
        // `push reg`
        [0x50..=0x57, ..] => Some((1, STACK_SLOT)),
        [0x41, 0x50..=0x57, ..] => Some((2, STACK_SLOT)),
        // `sub rsp, imm`
        [0x48, 0x83, 0xec, bytes @ 0..0x80, ..] => Some((4, bytes.into())),
        [0x48, 0x81, 0xec, a, b, 0, 0, ..] => Some((7, u16::from_le_bytes([a, b]).into())),
        _ => None,
    }
}

/// The offset and length of the branch in `cmp dword [rip + x], imm32; je`.
pub fn branch_on_global(code: &[u8]) -> Option<(usize, usize)> {
    match code {
        [0x81, 0x3d, _, _, _, _, _, _, _, _, 0x74, _, ..] => Some((10, 2)),
        [0x81, 0x3d, _, _, _, _, _, _, _, _, 0x0f, 0x84, _, _, _, _, ..] => Some((10, 6)),
        _ => None,
    }
}

/// The offset and length of the branch in `call [rip + x]; mov r12d, eax; test eax, eax; jcc`.
pub fn branch_on_call_result(code: &[u8]) -> Option<(usize, usize)> {
    matches!(code, [0xff, 0x15, _, _, _, _, 0x41, 0x89, 0xc4, 0x85, 0xc0, 0x74 | 0x75, _, ..])
        .then_some((11, 2))
}
