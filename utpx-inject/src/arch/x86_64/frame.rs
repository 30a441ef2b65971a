//! Signal frames, as the kernel lays them out for `rt_sigreturn`.

use std::arch::x86_64::__cpuid_count;
use std::ops::Range;

use super::Registers;
use crate::memory::{Memory, bytes_of};

/// Indices of a frame's words. The return address comes first.
const FLAGS: usize = 1;
const LINK: usize = 2;
const GENERAL: usize = 6;
const INSTRUCTION: usize = GENERAL + 16;
const SEGMENTS: usize = GENERAL + 18;
const VECTOR_STATE: usize = GENERAL + 23;
const BLOCKED: usize = GENERAL + 32;
/// With the `siginfo_t` that ends it.
const WORDS: usize = BLOCKED + 1 + 16;
const LEN: u64 = 8 * WORDS as u64;

/// `UC_FP_XSTATE`, `UC_SIGCONTEXT_SS` and `UC_STRICT_RESTORE_SS`.
const ALL_FLAGS: u64 = 7;
const USER_SEGMENTS: u64 = 0x33 | 0x2b << 48;
/// The kernel ignores an alternate stack with such flags, so the thread keeps the one it has.
const INVALID_STACK_FLAGS: (usize, u64) = (4, 7);

/// Offsets in the `XSAVE` area, and the magic numbers that tell the kernel that it is one.
const DESCRIPTION: usize = 464;
const FEATURES_IN_USE: usize = 512;
const SHORTEST: usize = 576;
const FIRST_MAGIC: u32 = 0x4650_5853;
const LAST_MAGIC: u32 = 0x4650_5845;

/// Handlers use less stack than this.
const MAX_SEARCHED: u64 = 256 << 10;

/// The stack pointer for a frame that ends below `top`, aligned as at a function's entry.
pub fn below(top: u64) -> u64 {
    (top.wrapping_sub(LEN) & !15).wrapping_sub(8)
}

pub fn build(returns_to: u64, registers: Registers, blocked: u64, vector_state: u64) -> Vec<u8> {
    let it = registers.0;
    let mut words = [0; WORDS];
    words[0] = returns_to;
    words[FLAGS] = ALL_FLAGS;
    words[INVALID_STACK_FLAGS.0] = INVALID_STACK_FLAGS.1;
    words[GENERAL..SEGMENTS].copy_from_slice(&[
        it.r8, it.r9, it.r10, it.r11, it.r12, it.r13, it.r14, it.r15, it.rdi, it.rsi, it.rbp,
        it.rbx, it.rdx, it.rax, it.rcx, it.rsp, it.rip, it.eflags,
    ]);
    words[SEGMENTS] = it.cs | it.ss << 48;
    words[VECTOR_STATE] = vector_state;
    words[BLOCKED] = blocked;
    bytes_of(&words)
}

/// Converts ptrace's `XSAVE` area to a signal frame's. The former has room for every feature of the
/// CPU, and the kernel would drop a state that is longer than the thread's own.
pub fn vector_state(whole: &[u8]) -> Option<Vec<u8>> {
    let features = u64::from_le_bytes(*whole.get(FEATURES_IN_USE..)?.first_chunk()?) | 3;
    let places = (2..64).filter(|bit| features >> bit & 1 == 1).map(|bit| __cpuid_count(0xd, bit));
    let len = places.map(|place| (place.ebx + place.eax) as usize).fold(SHORTEST, usize::max);
    let mut state = [whole.get(..len)?, &LAST_MAGIC.to_le_bytes()].concat();
    let first = u64::from(FIRST_MAGIC) | (state.len() as u64) << 32;
    let description = bytes_of(&[first, features, len as u64, 0, 0, 0]);
    state[DESCRIPTION..FEATURES_IN_USE].copy_from_slice(&description);
    Some(state)
}

/// A frame that may be live, or left over.
pub struct SignalFrame {
    /// Where the address is kept that the thread would resume at.
    pub slot: u64,
    pub instruction: u64,
    pub blocked: u64,
}

pub fn on_stack(memory: &Memory, stack: Range<u64>) -> Vec<SignalFrame> {
    let start = stack.start & !7;
    let len = stack.end.saturating_sub(start).min(MAX_SEARCHED);
    let words = memory.words(start, len / 8).unwrap_or_default();
    let is_frame =
        |it: &[u64]| it[SEGMENTS] == USER_SEGMENTS && it[FLAGS] <= ALL_FLAGS && it[LINK] == 0;
    let frames = words.windows(BLOCKED + 1).enumerate().filter(|(_, it)| is_frame(it));
    let found = |(index, it): (usize, &[u64])| SignalFrame {
        slot: start + 8 * (index + INSTRUCTION) as u64,
        instruction: it[INSTRUCTION],
        blocked: it[BLOCKED],
    };
    frames.map(found).collect()
}
