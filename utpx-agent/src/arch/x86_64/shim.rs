//! Assembly entry points. They are macros, since each names functions of a higher layer.

/// Defines the target of a jump that leaves the stack and the argument registers as they are at a
/// function's entry, and passes one extra word in r11. It calls `$dispatch(r11, &[u64; $words],
/// return address)`.
///
/// This is assembly because a Rust function with that many parameters would own, and could
/// overwrite, stack words that the caller never passed.
macro_rules! word_shim {
    ($visibility:vis fn $name:ident: $words:expr => $dispatch:path) => {
        // An even number of words keeps the stack aligned at the call.
        const _: () = assert!($words.is_multiple_of(2));

        #[unsafe(naked)]
        $visibility unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "push rbp",
                ".cfi_def_cfa_offset 16",
                ".cfi_offset rbp, -16",
                "mov rbp, rsp",
                ".cfi_def_cfa_register rbp",
                // The caller's stack words are copied here, where reading past its arguments is
                // defined. Each push brings the next lower one to the same distance.
                ".rept {stack_words}",
                "push qword ptr [rsp + 8 + 8 * {stack_words}]",
                ".endr",
                "push r9",
                "push r8",
                "push rcx",
                "push rdx",
                "push rsi",
                "push rdi",
                "mov rdi, r11",
                "mov rsi, rsp",
                "mov rdx, [rbp + 8]",
                "call {dispatch}",
                "leave",
                ".cfi_def_cfa rsp, 8",
                "ret",
                ".cfi_endproc",
                stack_words = const $words - $crate::arch::REGISTER_ARGS,
                dispatch = sym $dispatch,
            )
        }
    };
}

/// Exports `$name` as a jump to `$shim`, with the address of the static `$data` in r11.
macro_rules! export_stub {
    ($name:expr, $data:path => $shim:path) => {
        #[allow(unsafe_code)]
        const _: () = {
            #[unsafe(naked)]
            #[unsafe(export_name = $name)]
            unsafe extern "C" fn stub() {
                std::arch::naked_asm!(
                    ".cfi_startproc; lea r11, [rip + {}]; jmp {}; .cfi_endproc",
                    sym $data,
                    sym $shim,
                )
            }
        };
    };
}

/// Defines a target for `export_stub` that calls `$dispatch(the static, &[u64; 7]) -> Outcome`. It
/// then returns, or tail-calls another function with the caller's registers and stack.
macro_rules! forwarding_shim {
    ($visibility:vis fn $name:ident => $dispatch:path) => {
        #[unsafe(naked)]
        $visibility unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "push rbp",
                ".cfi_def_cfa_offset 16",
                ".cfi_offset rbp, -16",
                "mov rbp, rsp",
                ".cfi_def_cfa_register rbp",
                // `syscall` has a seventh word, and rax counts a variadic call's vector registers.
                "push qword ptr [rbp + 16]",
                "push r9",
                "push r8",
                "push rcx",
                "push rdx",
                "push rsi",
                "push rdi",
                "push rax",
                "mov rdi, r11",
                "lea rsi, [rsp + 8]",
                "call {dispatch}",
                "mov r11, rdx",
                "pop r10",
                "pop rdi",
                "pop rsi",
                "pop rdx",
                "pop rcx",
                "pop r8",
                "pop r9",
                "leave",
                ".cfi_def_cfa rsp, 8",
                ".cfi_restore rbp",
                "test r11, r11",
                "jnz 2f",
                "ret",
                "2: mov rax, r10",
                "jmp r11",
                ".cfi_endproc",
                dispatch = sym $dispatch,
            )
        }
    };
}

/// Defines a target for `export_stub` that jumps to the function in the static's first word. It
/// goes to `$shim` instead if that word is 0, or if the first argument is within the two `$bounds`.
macro_rules! range_filter {
    ($visibility:vis fn $name:ident: $bounds:path => $shim:path) => {
        #[unsafe(naked)]
        $visibility unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "mov r10, [r11]",
                "test r10, r10",
                "jz {always}",
                "cmp rdi, [rip + {bounds}]",
                "jb 2f",
                "cmp rdi, [rip + {bounds} + 8]",
                "jb {always}",
                "2: jmp r10",
                ".cfi_endproc",
                always = sym $shim,
                bounds = sym $bounds,
            )
        }
    };
}

/// Exports a function of up to three arguments. It calls `$before` with them, and then tail-calls
/// the address that this returns, so the callee sees the original return address.
macro_rules! tail_call_export {
    (fn $name:ident => $before:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                ".irp register, rdi, rsi, rdx",
                "push \\register",
                ".cfi_adjust_cfa_offset 8",
                ".endr",
                "call {before}",
                ".irp register, rdx, rsi, rdi",
                "pop \\register",
                ".cfi_adjust_cfa_offset -8",
                ".endr",
                "jmp rax",
                ".cfi_endproc",
                before = sym $before,
            )
        }
    };
}

/// Defines an indirect function (ifunc) as the first constructor. The loader calls `$resolver`
/// while it relocates the agent, and later runs the function that this returned.
macro_rules! ifunc_constructor {
    ($name:literal => $resolver:path) => {
        std::arch::global_asm!(
            ".pushsection .text",
            concat!(".type ", $name, ", @gnu_indirect_function"),
            concat!($name, ": jmp {resolver}"),
            ".section .init_array.00000, \"aw\"",
            ".balign 8",
            concat!(".quad ", $name),
            ".popsection",
            resolver = sym $resolver,
        );
    };
}

/// The address of a symbol that may not be defined, or 0.
macro_rules! weak {
    ($name:literal) => {{
        let address: usize;
        // SAFETY: this only reads the agent's GOT.
        unsafe {
            std::arch::asm!(
                concat!(".weak ", $name),
                concat!("mov {}, [rip + ", $name, "@GOTPCREL]"),
                out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            )
        };
        address
    }};
}

pub(crate) use {
    export_stub, forwarding_shim, ifunc_constructor, range_filter, tail_call_export, weak,
    word_shim,
};

pub const REGISTER_ARGS: usize = 6;

/// What a `forwarding_shim` does next. Returned in rax and rdx.
#[repr(C)]
pub struct Outcome {
    pub result: u64,
    /// Unless it is 0, the function to tail-call instead of returning.
    pub function: u64,
}
