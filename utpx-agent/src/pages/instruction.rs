//! The instruction at which a thread has faulted.

use std::fs;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};
use utpx_mirror::addr::PAGE;

use crate::sys;

/// A compare-and-swap loop faults at its first load, this many instructions early at most.
const LOOKAHEAD: usize = 12;
/// How often to ask about a thread that has yet to fall asleep.
const TRIES: usize = 100;

/// Where a thread of this process sleeps, if it does and the process may know.
pub fn of_sleeping(thread: u32) -> Option<u64> {
    for _ in 0..TRIES {
        let state = fs::read_to_string(format!("/proc/self/task/{thread}/syscall")).ok()?;
        if let Some((_, pc)) = state.trim_end().rsplit_once(" 0x") {
            return u64::from_str_radix(pc, 16).ok();
        }
        std::thread::yield_now();
    }
    None
}

/// Whether the code at `pc` updates memory atomically, if it can be read.
pub fn is_atomic(pc: u64) -> Option<bool> {
    let mut code = [0; 64];
    let in_page = code.len().min((PAGE - pc % PAGE) as usize);
    let len =
        [code.len(), in_page].into_iter().find(|len| sys::read_own(pc, &mut code[..*len]).is_ok());
    Some(starts_with_atomic(&code[..len?]))
}

fn starts_with_atomic(code: &[u8]) -> bool {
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
    use super::starts_with_atomic;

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
