//! Runs the program's callback as each call begins, like a profiler's callback.
//!
//! The simulator holds no lock and has no frame on the stack then, so the callback may block, throw
//! or end its thread. That simulates a driver that does so.

#![allow(unsafe_code)]

use std::ffi::c_char;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::failure;

/// Takes the symbol and the call's first six arguments.
type Callback = unsafe extern "C-unwind" fn(symbol: *const c_char, words: *const u64);

pub static CALLBACK: AtomicUsize = AtomicUsize::new(0);

#[unsafe(no_mangle)]
pub extern "C" fn gpu_sim_observe_calls(callback: Option<Callback>) {
    CALLBACK.store(callback.map_or(0, |callback| callback as usize), Ordering::SeqCst);
}

/// A thunk jumps here if there is a callback or a call is to fail, with the symbol in r11, its
/// function in r10 and its caller in rax. The arguments are all integers.
#[unsafe(naked)]
pub extern "C" fn intercept() {
    std::arch::naked_asm!(
        ".cfi_startproc",
        ".irp register, r10, r11, rax, r9, r8, rcx, rdx, rsi, rdi",
        "push \\register",
        ".cfi_adjust_cfa_offset 8",
        ".endr",
        "mov rax, [rip + {callback}]",
        "test rax, rax",
        "jz 2f",
        "mov rdi, r11",
        "mov rsi, rsp",
        "call rax",
        "2:",
        "mov rdi, [rsp + 48]",
        "mov rsi, [rsp + 56]",
        "call {error_for}",
        ".irp register, rdi, rsi, rdx, rcx, r8, r9, r11, r11, r10",
        "pop \\register",
        ".cfi_adjust_cfa_offset -8",
        ".endr",
        "test eax, eax",
        "jnz 3f",
        "jmp r10",
        "3:",
        "ret",
        ".cfi_endproc",
        callback = sym CALLBACK,
        error_for = sym failure::error_for,
    )
}
