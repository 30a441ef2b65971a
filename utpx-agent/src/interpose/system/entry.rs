//! The exported functions' entry into Rust, and forwarding to the next definition.
//!
//! A call that does not concern the agent is passed on by a tail call, with its registers and stack
//! unchanged. So variadic functions work, as do those that return twice or on another stack.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{mem, ptr};

use nix::errno::Errno;

use crate::arch::{self, Outcome};
use crate::loader;
use crate::next::Next;
use crate::next::next_definition;
use crate::runtime::{access, heap};

/// What most of these functions return for an error.
pub const FAILED: u64 = u64::MAX;

/// Returns the call's result, or `None` to pass it on. It must check its arguments before it uses a
/// lock, `malloc` or thread-local storage, since an allocator or a signal handler may call it.
///
/// It may assume that the call is to a function that the table pairs it with.
pub type Handler = unsafe fn(&Call) -> Option<u64>;

#[repr(C)]
pub struct Export {
    /// The next definition, or 0. `if_closed` reads it, so it must be the first field.
    function: AtomicU64,
    name: &'static CStr,
    next: Next,
    /// Whether it is `syscall`, whose first argument is a number.
    is_numbered: bool,
    handler: Handler,
}

impl Export {
    pub const fn new(name: &'static str, handler: Handler) -> Export {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("no final NUL") };
        let is_numbered = matches!(name.to_bytes(), b"syscall");
        Export {
            function: AtomicU64::new(0),
            name,
            next: Next::new(name, None),
            is_numbered,
            handler,
        }
    }

    /// Finds the next definition, if it is loaded.
    pub fn prepare(&self) {
        let versioned = self.version().and_then(|_| self.in_later_objects());
        let function = versioned.unwrap_or_else(|| next_definition(self.name) as u64);
        self.function.store(function, Ordering::Relaxed);
    }

    /// glibc's debugging allocator has these under no default version, so `dlsym` would skip it.
    fn version(&self) -> Option<&'static CStr> {
        matches!(self.name.to_bytes(), b"free" | b"realloc" | b"malloc_usable_size")
            .then_some(arch::OLDEST_GLIBC_VERSION)
    }

    fn in_later_objects(&self) -> Option<u64> {
        loader::defined_after(ptr::from_ref(self) as u64, self.name, self.version())
    }

    /// For a call that precedes `prepare`, or whose library was loaded after it. An allocator makes
    /// such calls as it starts, and `dlsym` may allocate.
    #[cold]
    fn look_up(&self) -> u64 {
        // A process has one such library, so it does not matter who calls.
        let function = (!super::is_prepared())
            .then(|| self.in_later_objects())
            .flatten()
            .unwrap_or_else(|| self.next.called_from(0));
        self.function.store(function, Ordering::Relaxed);
        function
    }
}

/// Exports each name, and lists those of libc in `LIBC`.
macro_rules! exports {
    (
        $(libc $($name:ident)|+ => $entry:ident $handler:expr;)+
        $(other $($other:ident)|+ => $other_handler:expr;)+
    ) => {
        $($crate::interpose::system::entry::exports!(
            @each [$($name)+] $entry $handler
        );)+
        $($crate::interpose::system::entry::exports!(
            @each [$($other)+] always $other_handler
        );)+
        pub static LIBC: &[&Export] = &[$($(&$name),+),+];
    };
    (@each [$($name:ident)+] $entry:ident $handler:expr) => {$(
        #[allow(non_upper_case_globals)]
        static $name: Export = Export::new(concat!(stringify!($name), "\0"), $handler);

        $crate::arch::export_stub!(
            stringify!($name), $name => $crate::interpose::system::entry::$entry
        );
    )+};
}
pub(super) use exports;

// For functions that every program calls all the time. The handler runs only if the first argument
// may point to a closed page.
arch::range_filter!(pub fn if_closed: access::CLOSED_BOUNDS => always);
// The same, if it may be a heap block of the mirror's.
arch::range_filter!(pub fn if_heap: heap::BOUNDS => always);
arch::forwarding_shim!(pub fn always => dispatch);

extern "C-unwind" fn dispatch(export: &Export, words: &[u64; 7]) -> Outcome {
    let function = match export.function.load(Ordering::Relaxed) {
        0 => export.look_up(),
        function => function,
    };
    let call = match *words {
        [number, args @ ..] if export.is_numbered => Call { function, number: Some(number), args },
        [args @ .., _] => Call { function, number: None, args },
    };
    // SAFETY: the table pairs this handler with this function.
    match unsafe { (export.handler)(&call) } {
        Some(result) => Outcome { result, function: 0 },
        None => Outcome { result: 0, function },
    }
}

pub fn fail(errno: Errno) -> u64 {
    errno.set();
    FAILED
}

/// A call as the program made it. Only unsafe code can change an argument.
#[derive(Clone, Copy)]
pub struct Call {
    function: u64,
    number: Option<u64>,
    args: [u64; 6],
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

    /// The definition that it is passed on to.
    pub fn function(&self) -> u64 {
        self.function
    }

    /// The system call's number, if the function is `syscall`. `args` then follow it.
    pub fn number(&self) -> Option<u64> {
        self.number
    }

    /// Those past the function's last are garbage, and are passed on unused.
    pub fn args(&self) -> [u64; 6] {
        self.args
    }

    pub fn int(&self, arg: usize) -> i32 {
        self.args[arg] as i32
    }
}
