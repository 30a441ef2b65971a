//! The way from a patched function into Rust, and back out to the original.
//!
//! Every function in the API table takes only integers and pointers, so one shim serves them all:
//! a call is its argument words.

#![allow(unsafe_code)]

use std::arch::naked_asm;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{array, mem};

use nix::errno::Errno;
use utpx_common::api::{Arg, MAX_ARGS, Place, Symbol};

use super::user::Pointer;
use crate::log::{self, log};

const REGISTER_ARGS: usize = 6;

static DISABLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Whether this thread is running the agent's code, or the library's on the agent's behalf.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

pub trait Handler: Sync {
    /// Returns the call's status code.
    fn handle(&'static self, call: &mut Call) -> u32;
}

pub struct Hook {
    symbol: &'static Symbol,
    original: u64,
    handler: &'static dyn Handler,
}

impl Hook {
    /// The word that a stub must pass to `entry`.
    pub fn leak(symbol: &'static Symbol, original: u64, handler: &'static dyn Handler) -> u64 {
        Box::into_raw(Box::new(Hook { symbol, original, handler })) as u64
    }
}

pub struct Call {
    hook: &'static Hook,
    /// Those past the function's last argument are garbage, and are passed on unused.
    words: [u64; MAX_ARGS],
}

impl Call {
    pub fn symbol(&self) -> &'static Symbol {
        self.hook.symbol
    }

    pub fn word(&self, arg: Arg) -> u64 {
        self.words[usize::from(arg)]
    }

    pub fn set_word(&mut self, arg: Arg, word: u64) {
        self.words[usize::from(arg)] = word;
    }

    /// An argument that the function's contract makes a pointer to host memory, unless it is null.
    pub fn pointer(&self, arg: Arg) -> Option<Pointer> {
        Pointer::new(self.word(arg))
    }

    /// `None` if the word would be in a structure whose pointer is null.
    pub fn word_at(&self, place: Place) -> Option<u64> {
        match place {
            Place::Arg(arg) => Some(self.word(arg)),
            Place::Field { arg, offset } => Some(self.pointer(arg)?.offset(offset.into()).read()),
        }
    }

    pub fn pointer_at(&self, place: Place) -> Option<Pointer> {
        Pointer::new(self.word_at(place)?)
    }

    /// Calls the original function with the words as they are now.
    pub fn forward(&self) -> u32 {
        type W = u64;
        type Original = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> u32;
        let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p] = self.words;
        // SAFETY: the address is a function's, and under the System V ABI a function ignores
        // words beyond its own. Its arguments are the program's, or a handler's stand-ins.
        unsafe {
            let original = mem::transmute::<u64, Original>(self.hook.original);
            original(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
        }
    }
}

/// From now on every call goes straight to its original.
pub fn disable() {
    DISABLED.store(true, Ordering::Relaxed);
}

pub fn is_disabled() -> bool {
    DISABLED.load(Ordering::Relaxed)
}

/// Runs the agent's code on a thread of the program's: errno is kept, hooked functions go straight
/// to their originals, and a panic ends the process rather than unwinding into C.
pub fn shielded<T>(body: impl FnOnce() -> T) -> T {
    let (errno, was_inside) = (Errno::last_raw(), INSIDE.replace(true));
    let result = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| {
        log::stop(format_args!(
            "the agent has hit a bug of its own; please report it, and run with UTPX_MODE=HOST \
             or without the agent"
        ))
    });
    INSIDE.set(was_inside);
    Errno::set_raw(errno);
    result
}

/// Runs the program's code from within the agent's, with the hooks at work again.
pub fn unshielded<T>(body: impl FnOnce() -> T) -> T {
    let was_inside = INSIDE.replace(false);
    let result = body();
    INSIDE.set(was_inside);
    result
}

pub fn entry_address() -> u64 {
    entry as *const () as u64
}

/// Reached by a jump, with the stack and the argument registers as at a hooked function's entry,
/// and its `Hook` in r11. Hand-written because a Rust function with 16 parameters would own, and
/// could overwrite, stack words that the caller never passed.
#[unsafe(naked)]
unsafe extern "C" fn entry() {
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "push r9",
        "push r8",
        "push rcx",
        "push rdx",
        "push rsi",
        "push rdi",
        "mov rdi, r11",
        "mov rsi, rsp",
        // The caller's stack words are copied here, where reading past its arguments is defined.
        "sub rsp, {stack_bytes}",
        "xor eax, eax",
        "2:",
        "mov rdx, [rbp + 16 + rax]",
        "mov [rsp + rax], rdx",
        "add eax, 8",
        "cmp eax, {stack_bytes}",
        "jb 2b",
        "mov rdx, rsp",
        "call {dispatch}",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
        stack_bytes = const (MAX_ARGS - REGISTER_ARGS) * 8,
        dispatch = sym dispatch,
    )
}

// An even number of words keeps the stack aligned at the call above.
const _: () = assert!(MAX_ARGS.is_multiple_of(2));

extern "C" fn dispatch(
    hook: &'static Hook,
    registers: &[u64; REGISTER_ARGS],
    stack: &[u64; MAX_ARGS - REGISTER_ARGS],
) -> u32 {
    let words =
        array::from_fn(|i| registers.get(i).copied().unwrap_or_else(|| stack[i - REGISTER_ARGS]));
    let mut call = Call { hook, words };
    if INSIDE.get() || is_disabled() {
        return call.forward();
    }
    shielded(|| {
        let code = hook.handler.handle(&mut call);
        log!(Trace, "{}{registers:x?} = {code}", hook.symbol.name);
        code
    })
}
