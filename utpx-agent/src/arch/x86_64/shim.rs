//! The way into Rust for a function that takes only integers and pointers.

/// Defines a function that is reached by a jump, with the stack and the argument registers as at the
/// real function's entry, and a word of the jumper's in r11. It calls
/// `$dispatch(that word, &[u64; $words], the caller's address)`.
///
/// Hand-written because a Rust function with that many parameters would own, and could overwrite,
/// stack words that the caller never passed.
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

pub(crate) use word_shim;

pub const REGISTER_ARGS: usize = 6;
