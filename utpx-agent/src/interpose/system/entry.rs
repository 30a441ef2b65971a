//! The way from an exported function into Rust, and on to the definition that it hides.
//!
//! A call that does not concern the agent goes on by a jump, with its registers and stack as they
//! were. So variadic functions, and those that return twice or on another stack, work unchanged.

#![allow(unsafe_code)]

use std::arch::{asm, naked_asm};
use std::ffi::{CStr, c_long};
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;

use crate::access;
use crate::interpose::hidden_definition;
use crate::interpose::next::Next;

/// What most of these functions return for an error.
pub const FAILED: u64 = u64::MAX;

/// Gives the call's result, or `None` to pass it on. It must look at its arguments before it uses a
/// lock, `malloc` or thread-local storage: an allocator or a signal handler may be the caller.
pub type Handler = fn(&Call) -> Option<u64>;

/// What a call does before the hidden definition is known.
#[derive(Clone, Copy)]
pub enum Early {
    LookUp,
    /// The function is one that allocators call as they start, and `dlsym` may allocate. It makes
    /// this system call.
    SystemCall(c_long),
    /// The same for `syscall`.
    AnySystemCall,
    /// The same for `pthread_mutex_lock`.
    TryLock,
}

#[repr(C)]
pub struct Export {
    /// The hidden definition, or 0. The stubs read it.
    function: AtomicU64,
    name: &'static CStr,
    next: Next,
    early: Early,
    handler: Handler,
}

impl Export {
    pub const fn new(name: &'static str, early: Early, handler: Handler) -> Export {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no final NUL") };
        Export { function: AtomicU64::new(0), name, next: Next::new(name, None), early, handler }
    }

    /// Finds the hidden definition, if it is loaded.
    pub fn prepare(&self) -> u64 {
        let function = hidden_definition(self.name) as u64;
        self.function.store(function, Ordering::Relaxed);
        function
    }

    #[cold]
    fn look_up(&self) -> u64 {
        if self.prepare() == 0 {
            // A process has one such library, so it does not matter who calls.
            let function = self.next.called_from(0);
            self.function.store(function, Ordering::Relaxed);
        }
        self.function.load(Ordering::Relaxed)
    }
}

/// Exports each name, and lists those of libc in `LIBC`.
macro_rules! exports {
    (
        $(libc $($name:ident)|+ $([$early:expr])? => $entry:ident $handler:expr;)+
        $(other $($other:ident)|+ => $other_handler:expr;)+
    ) => {
        $($crate::interpose::system::entry::exports!(
            @each [$($name)+] $entry [$($early,)? Early::LookUp][0], $handler
        );)+
        $($crate::interpose::system::entry::exports!(
            @each [$($other)+] always Early::LookUp, $other_handler
        );)+
        pub static LIBC: &[&Export] = &[$($(&$name),+),+];
    };
    (@each [$($name:ident)+] $entry:ident $early:expr, $handler:expr) => {$(
        #[allow(non_upper_case_globals)]
        static $name: Export = Export::new(concat!(stringify!($name), "\0"), $early, $handler);

        #[allow(unsafe_code)]
        const _: () = {
            #[unsafe(naked)]
            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn stub() {
                std::arch::naked_asm!(
                    ".cfi_startproc",
                    "lea r11, [rip + {}]",
                    "jmp {}",
                    ".cfi_endproc",
                    sym $name,
                    sym $crate::interpose::system::entry::$entry,
                )
            }
        };
    )+};
}
pub(super) use exports;

/// For the functions that every program calls all the time: only a first argument that a system
/// call could fail on reaches the handler.
#[unsafe(naked)]
pub unsafe extern "C" fn if_closed() {
    naked_asm!(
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
        always = sym always,
        bounds = sym access::CLOSED_BOUNDS,
    )
}

/// Reached by a jump, with the export in r11.
#[unsafe(naked)]
pub unsafe extern "C" fn always() {
    naked_asm!(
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
        dispatch = sym dispatch,
    )
}

/// Returned in rax and rdx.
#[repr(C)]
struct Outcome {
    result: u64,
    /// Unless it is 0, the function to jump to instead.
    function: u64,
}

extern "C-unwind" fn dispatch(export: &Export, words: &[u64; 7]) -> Outcome {
    let done = |result| Outcome { result, function: 0 };
    let ([args @ .., _], [number, shifted @ ..]) = (*words, *words);
    let function = match (export.function.load(Ordering::Relaxed), export.early) {
        (0, Early::LookUp) => export.look_up(),
        (0, Early::SystemCall(number)) => return done(system_call(number.cast_unsigned(), args)),
        (0, Early::AnySystemCall) => return done(system_call(number, shifted)),
        (0, Early::TryLock) => return done(lock_by_trying(args[0])),
        (function, _) => function,
    };
    let call = match export.early {
        Early::AnySystemCall => Call { function, number: Some(number), args: shifted },
        _ => Call { function, number: None, args },
    };
    (export.handler)(&call).map_or(Outcome { result: 0, function }, done)
}

fn system_call(number: u64, [a, b, c, d, e, f]: [u64; 6]) -> u64 {
    let result: i64;
    // SAFETY: it is the call that the program asked for.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    if (-4095..0).contains(&result) { fail(Errno::from_raw(-result as i32)) } else { result as u64 }
}

fn lock_by_trying(mutex: u64) -> u64 {
    loop {
        // SAFETY: the program is locking this mutex.
        match unsafe { libc::pthread_mutex_trylock(mutex as _) } {
            libc::EBUSY => std::thread::yield_now(),
            result => return result as u64,
        }
    }
}

pub fn fail(errno: Errno) -> u64 {
    errno.set();
    FAILED
}

/// The table sends each function to a handler that uses only the arguments that it has.
#[derive(Clone, Copy)]
pub struct Call {
    function: u64,
    /// For `syscall`, whose other arguments follow it.
    pub number: Option<u64>,
    /// Those past the function's last are garbage, and are passed on unused.
    pub args: [u64; 6],
}

impl Call {
    /// A result that is an `int` has garbage in its upper half.
    pub fn forward(&self) -> u64 {
        type W = u64;
        type Function = unsafe extern "C-unwind" fn(W, W, W, W, W, W, W) -> W;
        let [a, b, c, d, e, f] = self.args;
        // SAFETY: it is the function that the program called, which ignores words beyond its own.
        unsafe {
            let function = mem::transmute::<u64, Function>(self.function);
            match self.number {
                Some(number) => function(number, a, b, c, d, e, f),
                None => function(a, b, c, d, e, f, 0),
            }
        }
    }

    /// The same call with one argument changed.
    ///
    /// # Safety
    ///
    /// The word must be valid for all that the function does with it.
    pub unsafe fn with(mut self, arg: usize, word: u64) -> Call {
        self.args[arg] = word;
        self
    }

    pub fn int(&self, arg: usize) -> i32 {
        self.args[arg] as i32
    }
}
