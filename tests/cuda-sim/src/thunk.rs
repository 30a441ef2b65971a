//! Exported entry points that start as the real driver's do, because hooks patch those bytes and
//! uprobes sit on them.
//!
//! A thunk undoes its prologue and jumps on, so the function behind it sees the caller's registers
//! and stack, whatever its signature.

/// The prologue of a symbol, spread evenly and by name alone:
///
/// 0. driver 580's: a frame, then the shutdown check;
/// 1. driver 595's: the check with a short jump, then a frame;
/// 2. the same with a near jump, as in its longer functions;
/// 3. `endbr64`, then as 0.
pub const fn style(symbol: &str) -> usize {
    let (mut sum, mut index) = (0, 0);
    while index < symbol.len() {
        sum += symbol.as_bytes()[index] as usize;
        index += 1;
    }
    sum % 4
}

macro_rules! thunk {
    ($symbol:ident => $function:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        extern "C" fn $symbol() {
            std::arch::naked_asm!(
                ".if {style} == 1 || {style} == 2",
                "    cmp dword ptr [rip + {state}], {shut_down}",
                "    .if {style} == 1",
                "        je 2f",
                "    .else",
                "        .byte 0x0f, 0x84",
                "        .long 2f - 3f",
                "        3:",
                "    .endif",
                "    push rbp",
                "    mov rbp, rsp",
                "    sub rsp, 16",
                "    leave",
                ".else",
                "    .if {style} == 3",
                "        endbr64",
                "    .endif",
                "    push rbp",
                "    mov rbp, rsp",
                "    push r12",
                "    sub rsp, 8",
                "    cmp dword ptr [rip + {state}], {shut_down}",
                "    mov r12, [rbp - 8]",
                "    leave",
                "    je 2f",
                ".endif",
                "cmp qword ptr [rip + {countdown}], 0",
                "jne 4f",
                "5:",
                "jmp {function}",
                "2:",
                "mov eax, {deinitialized}",
                "ret",
                // Asks whether to fail, and keeps the arguments, which are all integers.
                "4:",
                "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
                "mov rdi, [rsp + 56]",
                "lea rsi, [rip + 6f]",
                "call {error_for}",
                "pop r9; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
                "test eax, eax",
                "jz 5b",
                "ret",
                ".pushsection .rodata",
                concat!("6: .asciz \"", stringify!($symbol), "\""),
                ".popsection",
                countdown = sym $crate::failure::COUNTDOWN,
                error_for = sym $crate::failure::error_for,
                style = const $crate::thunk::style(stringify!($symbol)),
                state = sym $crate::process::STATE,
                shut_down = const $crate::process::SHUT_DOWN,
                deinitialized = const $crate::error::Error::DEINITIALIZED.code(),
                function = sym $function,
            )
        }
    };
}

pub(crate) use thunk;
