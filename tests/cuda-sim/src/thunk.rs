//! Exported entry points with the real driver's prologues, because hooks patch those bytes and
//! uprobes attach to them.
//!
//! The function behind a thunk sees the caller's arguments, whatever its signature: a thunk undoes
//! its prologue and jumps on, or else is that of a function with no arguments on the stack.

/// The prologue of a symbol, by name alone:
///
/// 0. driver 580's: a frame, then the shutdown check;
/// 1. driver 595's: the check with a short jump, then a frame;
/// 2. the same with a near jump, as in its longer functions;
/// 3. `endbr64`, then as 0;
/// 4. as 0, and then a call through a table, as in driver 580's short functions;
/// 5. driver 535's: the check, and a jump through a table.
///
/// The first four are spread evenly. Memory functions have only those that UCX can patch.
pub const fn style(symbol: &str) -> usize {
    let (mut sum, mut index) = (0, 0);
    while index < symbol.len() {
        sum += symbol.as_bytes()[index] as usize;
        index += 1;
    }
    match symbol.as_bytes() {
        b"cuMemAllocHost_v2" => 5,
        b"cuMemAlloc_v2" | b"cuMemAllocPitch_v2" | b"cuMemMap" | b"cuMemFreeHost" => 1,
        b"cuMemAllocManaged" | b"cuMemFree_v2" | b"cuMemUnmap" => 4,
        b"cuMemAllocAsync" | b"cuMemFreeAsync" => 4,
        _ => sum % 4,
    }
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
                ".elseif {style} == 4",
                "    .cfi_startproc",
                "    push rbp",
                "    .cfi_def_cfa_offset 16",
                "    .cfi_offset rbp, -16",
                "    mov rbp, rsp",
                "    .cfi_def_cfa_register rbp",
                "    push r12",
                "    .cfi_offset r12, -24",
                "    sub rsp, 8",
                "    cmp dword ptr [rip + {state}], {shut_down}",
                "    .byte 0x0f, 0x84",
                "    .long 23f - 3f",
                "    3:",
                "    call [rip + 7f]",
                "    mov r12d, eax",
                "    test eax, eax",
                "    je 22f",
                "    22:",
                "    mov eax, r12d",
                "    mov r12, [rbp - 8]",
                "    leave",
                "    ret",
                "    23:",
                "    mov r12d, {deinitialized}",
                "    jmp 22b",
                "    .cfi_endproc",
                ".elseif {style} == 5",
                "    cmp dword ptr [rip + {state}], {shut_down}",
                "    je 2f",
                "    jmp [rip + 7f]",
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
                "8:",
                "mov r11, [rip + {countdown}]",
                "or r11, [rip + {callback}]",
                "jnz 4f",
                "jmp {function}",
                "2:",
                "mov eax, {deinitialized}",
                "ret",
                "4:",
                ".if {style} == 4",
                "    mov rax, [rbp + 8]",
                ".else",
                "    mov rax, [rsp]",
                ".endif",
                "lea r10, [rip + {function}]",
                "lea r11, [rip + 6f]",
                "jmp {intercept}",
                ".pushsection .rodata",
                concat!("6: .asciz \"", stringify!($symbol), "\""),
                ".popsection",
                ".pushsection .data.rel.ro, \"aw\"",
                ".balign 8",
                "7: .quad 8b",
                ".popsection",
                countdown = sym $crate::failure::COUNTDOWN,
                callback = sym $crate::observer::CALLBACK,
                intercept = sym $crate::observer::intercept,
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
