//! The stacks that the agent's code runs on, since a program's thread or fiber may have only a few
//! KiB.
//!
//! A thread keeps its stacks until it exits.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use nix::sys::mman::{MapFlags, ProtFlags, mprotect, munmap};
use utpx_mirror::addr::PAGE;

use crate::{arch, sys};

/// Includes the guard page. HIP can run a compiler when the agent creates a stream.
const LEN: usize = 2 << 20;
/// The agent's frames use the upper part, and its library calls the lower. The frames take far less
/// than this, which leaves room for a cleanup while the lower part is still in use.
const UPPER_LEN: usize = 512 << 10;

/// The top of a stack's mapping, which holds the link of the free list.
#[derive(Clone, Copy)]
pub struct Stack(NonNull<Option<Stack>>);

/// A thread's free list of stacks.
pub struct FreeStacks(Cell<Option<Stack>>);

impl Stack {
    /// Aligned for a call.
    pub fn top(self) -> usize {
        self.0.as_ptr() as usize
    }

    /// As `top`, for the lower part.
    pub fn lower_top(self) -> usize {
        self.top() - UPPER_LEN
    }
}

impl FreeStacks {
    pub const fn new() -> FreeStacks {
        FreeStacks(Cell::new(None))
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
        // Not a Rust thread-local destructor, since registering one takes the loader's lock.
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

unsafe extern "C" fn unmap_all(free_stacks: *mut c_void) {
    // SAFETY: `map` stored this thread's list, whose stacks nothing uses.
    unsafe {
        while let Some(stack) = (*free_stacks.cast::<FreeStacks>()).take() {
            let _ = munmap(stack.0.byte_sub(LEN - 16).cast(), LEN);
        }
    }
}
