//! The stacks that the agent's code runs on, since a program's task may have only a few KiB.
//!
//! A thread keeps those that it has used until it ends.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use utpx_mirror::addr::PAGE;

/// With its guard page. HIP can run a compiler when the agent creates a stream.
const LEN: usize = 2 << 20;
/// The upper part. The agent's own frames take far less, which leaves room for those of a clean-up
/// while the lower part is still in use.
const UPPER_LEN: usize = 512 << 10;

/// The top of a mapping, where it links to the thread's next spare one.
#[derive(Clone, Copy)]
pub struct Stack(NonNull<Option<Stack>>);

/// A thread's stacks that nothing is running on.
pub struct Spare(Cell<Option<Stack>>);

impl Stack {
    /// Aligned for a call.
    pub fn top(self) -> usize {
        self.0.as_ptr() as usize
    }

    /// The same for the lower part.
    pub fn lower_top(self) -> usize {
        self.top() - UPPER_LEN
    }

    fn start(self) -> *mut c_void {
        self.0.as_ptr().wrapping_byte_sub(LEN - 16).cast()
    }
}

impl Spare {
    pub const fn new() -> Spare {
        Spare(Cell::new(None))
    }

    pub fn take(&self) -> Option<Stack> {
        let stack = self.0.get()?;
        // SAFETY: `give` stored the link, and the stack is still mapped.
        self.0.set(unsafe { stack.0.read() });
        Some(stack)
    }

    pub fn give(&self, stack: Stack) {
        // SAFETY: the link lies above every frame.
        unsafe { stack.0.write(self.0.get()) };
        self.0.set(Some(stack));
    }

    /// A new stack, which is unmapped when the thread ends. `self` is a thread-local of the caller's.
    pub fn map(&self) -> Option<Stack> {
        // Not a destructor of Rust's: registering one takes the loader's lock.
        static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
            let mut key = 0;
            // SAFETY: the key only ever holds what `unmap_all` takes.
            (unsafe { libc::pthread_key_create(&mut key, Some(unmap_all)) } == 0).then_some(key)
        });
        let map = |placement| {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK | placement;
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: with no address given, the call replaces no mapping.
            let start = unsafe { libc::mmap(ptr::null_mut(), LEN, access, flags, -1, 0) };
            (start != libc::MAP_FAILED).then_some(start)
        };
        // Below the program's stacks if it can be. A return probe that is hit at a higher address
        // makes Linux drop the pending one of the program's call, and then kill the process.
        let start = map(crate::arch::MAP_LOW.bits()).or_else(|| map(0))?;
        // SAFETY: the page is the new mapping's, and a thread-local outlives its thread's keys.
        unsafe {
            libc::mprotect(start, PAGE as usize, libc::PROT_NONE);
            KEY.inspect(|key| _ = libc::pthread_setspecific(*key, ptr::from_ref(self).cast()));
        }
        NonNull::new(start.wrapping_byte_add(LEN - 16).cast()).map(Stack)
    }
}

unsafe extern "C" fn unmap_all(spare: *mut c_void) {
    // SAFETY: `map` stored this thread's list, whose stacks nothing uses.
    unsafe {
        while let Some(stack) = (*spare.cast::<Spare>()).take() {
            libc::munmap(stack.start(), LEN);
        }
    }
}
