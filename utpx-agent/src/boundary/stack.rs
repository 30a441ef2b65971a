//! The stacks that the agent's code runs on, since a program's task may have only a few KiB.
//!
//! A thread keeps those that it has used until it ends.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use nix::sys::mman::{MapFlags, ProtFlags, mprotect, munmap};
use utpx_mirror::addr::PAGE;

use crate::{arch, sys};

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

    /// # Safety
    /// The stack must be this thread's, unused, and not in the list already.
    pub unsafe fn give(&self, stack: Stack) {
        // SAFETY: the link lies above every frame.
        unsafe { stack.0.write(self.0.get()) };
        self.0.set(Some(stack));
    }

    /// A new stack, which is unmapped when the thread exits.
    ///
    /// # Safety
    /// `self` must be a thread-local of the calling thread.
    pub unsafe fn map(&self) -> Option<Stack> {
        // Not a destructor of Rust's: registering one takes the loader's lock.
        static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
            let mut key = 0;
            // SAFETY: the key only ever holds what `unmap_all` takes.
            (unsafe { libc::pthread_key_create(&mut key, Some(unmap_all)) } == 0).then_some(key)
        });
        let map = |flags| sys::map_anonymous(0, LEN, sys::READ_WRITE, MapFlags::MAP_STACK | flags);
        // Below the program's stacks if possible. When a uretprobe is hit at a higher stack
        // address, Linux drops the pending one of the program's call, and then kills the process.
        let start = map(arch::MAP_LOW).or_else(|_| map(MapFlags::empty())).ok()?;
        // SAFETY: both addresses are in the new mapping, and a thread-local outlives the keys.
        unsafe {
            let _ = mprotect(start, PAGE as usize, ProtFlags::PROT_NONE);
            KEY.inspect(|key| _ = libc::pthread_setspecific(*key, ptr::from_ref(self).cast()));
            Some(Stack(start.byte_add(LEN - 16).cast()))
        }
    }
}

unsafe extern "C" fn unmap_all(spare: *mut c_void) {
    // SAFETY: `map` stored this thread's list, whose stacks nothing uses.
    unsafe {
        while let Some(stack) = (*spare.cast::<Spare>()).take() {
            let _ = munmap(stack.0.byte_sub(LEN - 16).cast(), LEN);
        }
    }
}
