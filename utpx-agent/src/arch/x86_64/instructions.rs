//! Recognises and encodes short instruction sequences.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};

/// `int3`, which debuggers and uprobes write over an instruction.
pub const BREAKPOINT: u8 = 0xcc;
/// An empty function and its padding take this many bytes.
pub const FUNCTION_ALIGN: usize = 16;
const END_BRANCH: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
const RETURN: u8 = 0xc3;
/// A compare-and-swap loop faults at its first load, this many instructions early at most.
const LOOKAHEAD: usize = 12;

/// `mov rax, target; jmp rax`, which fits in an empty function.
pub fn absolute_jump(target: usize) -> Vec<u8> {
    [&[0x48, 0xb8][..], &target.to_le_bytes(), &[0xff, 0xe0]].concat()
}

/// The offset of a function's `ret`, if the function is empty and only padding follows it.
pub fn return_offset(code: &[u8; FUNCTION_ALIGN]) -> Option<usize> {
    let body = code.strip_prefix(END_BRANCH).unwrap_or(code);
    let mut padding = Decoder::new(64, body.strip_prefix(&[RETURN])?, DecoderOptions::NONE);
    let is_padding =
        padding.iter().all(|it| matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3));
    is_padding.then_some(FUNCTION_ALIGN - body.len())
}

/// Whether the code starts with an atomic update of memory, or with the load before one.
pub fn starts_with_atomic(code: &[u8]) -> bool {
    let has_memory = |it: &Instruction| it.op_kinds().any(|kind| kind == OpKind::Memory);
    let swaps = |it: &Instruction| {
        use Mnemonic::{Cmpxchg, Cmpxchg8b, Cmpxchg16b};
        it.has_lock_prefix() && matches!(it.mnemonic(), Cmpxchg | Cmpxchg8b | Cmpxchg16b)
    };
    let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
    let first = decoder.decode();
    first.has_lock_prefix()
        || (first.mnemonic() == Mnemonic::Xchg && has_memory(&first))
        || (decoder.iter().take(LOOKAHEAD))
            .take_while(|it| it.mnemonic() != Mnemonic::Ret)
            .any(|it| swaps(&it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_return_with_padding_behind_it_is_replaced() {
        let offset =
            |start: &[u8]| return_offset([start, &[0x90; FUNCTION_ALIGN]].concat().first_chunk()?);
        assert_eq!(offset(&[RETURN, 0x0f, 0x1f, 0x40, 0]), Some(0));
        assert_eq!(offset(&[END_BRANCH, &[RETURN]].concat()), Some(4));
        // A breakpoint, and the next function right behind.
        assert_eq!([offset(&[0xcc]), offset(&[RETURN, 0x55])], [None; 2]);
    }

    #[test]
    fn locked_instructions_and_the_load_before_a_swap_are_atomic() {
        // lock xadd [rdi], rax
        assert!(starts_with_atomic(&[0xf0, 0x48, 0x0f, 0xc1, 0x07]));
        // xchg [rdi], eax
        assert!(starts_with_atomic(&[0x87, 0x07]));
        // mov eax, [rdi]; lea edx, [rax + 1]; lock cmpxchg [rdi], edx
        assert!(starts_with_atomic(&[0x8b, 0x07, 0x8d, 0x50, 0x01, 0xf0, 0x0f, 0xb1, 0x17]));
    }

    #[test]
    fn plain_accesses_are_not() {
        // add dword [rdi], 1
        assert!(!starts_with_atomic(&[0x83, 0x07, 0x01]));
        // mov eax, [rdi]; ret; lock cmpxchg [rdi], edx
        assert!(!starts_with_atomic(&[0x8b, 0x07, 0xc3, 0xf0, 0x0f, 0xb1, 0x17]));
    }
}
