//! The instruction at which a thread has faulted.

use std::fs;

use utpx_mirror::addr::PAGE;

use crate::{arch, sys};

/// How many times to query a thread that has not blocked yet.
const TRIES: usize = 100;

/// The program counter of a blocked thread of this process, if procfs gives it.
pub fn of_sleeping(thread: u32) -> Option<u64> {
    for _ in 0..TRIES {
        let state = fs::read_to_string(format!("/proc/self/task/{thread}/syscall")).ok()?;
        if let Some((_, pc)) = state.trim_end().rsplit_once(" 0x") {
            return u64::from_str_radix(pc, 16).ok();
        }
        std::thread::yield_now();
    }
    None
}

/// Whether the code at `pc` updates memory atomically, if it can be read.
pub fn is_atomic(pc: u64) -> Option<bool> {
    let mut code = [0; 64];
    let in_page = code.len().min((PAGE - pc % PAGE) as usize);
    let len =
        [code.len(), in_page].into_iter().find(|len| sys::read_own(pc, &mut code[..*len]).is_ok());
    Some(arch::starts_with_atomic(&code[..len?]))
}
