//! The instruction at which a thread has faulted.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, Register};

use crate::addr::PAGE;
use crate::sys;

/// How many instructions are looked at.
const REACH: usize = 200;
/// How often to ask about a thread that has yet to fall asleep.
const TRIES: usize = 100;

/// Where a thread of this process sleeps, if it does and the process may know.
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

/// Whether the code at `pc` updates memory atomically, or soon will, if it can be read. An atomic
/// takes no fault of its own on a page that an access just before it has opened.
pub fn is_atomic(pc: u64) -> Option<bool> {
    leads_to_atomic(pc, |at, code| sys::read_own(at, code).is_ok())
}

/// Follows branches and direct calls, nearest first.
fn leads_to_atomic(pc: u64, read: impl Fn(u64, &mut [u8]) -> bool) -> Option<bool> {
    let mut pages = BTreeMap::new();
    let mut decode = |at: u64| {
        // An instruction can reach into the next page, which may not be there.
        let code = pages.entry(at / PAGE).or_insert_with(|| {
            let mut code = vec![0; PAGE as usize + 16];
            let len = [code.len(), PAGE as usize]
                .into_iter()
                .find(|len| read(at - at % PAGE, &mut code[..*len]));
            code.truncate(len.unwrap_or(0));
            code
        });
        let rest = code.get((at % PAGE) as usize..)?;
        Some(Decoder::with_ip(64, rest, at, DecoderOptions::NONE).decode())
    };
    let first = decode(pc)?;
    if first.mnemonic() == Mnemonic::Xchg {
        return Some(true);
    }
    let (mut pending, mut seen) = (VecDeque::from([pc]), BTreeSet::new());
    while let Some(at) = pending.pop_front().filter(|_| seen.len() < REACH) {
        let Some(it) = seen.insert(at).then(|| decode(at)).flatten() else { continue };
        // A global variable or a local one is not managed memory.
        if it.has_lock_prefix() && !matches!(it.memory_base(), Register::RIP | Register::RSP) {
            return Some(true);
        }
        let (next, target) = (it.next_ip(), it.near_branch_target());
        match it.flow_control() {
            FlowControl::Next | FlowControl::IndirectCall => pending.push_back(next),
            FlowControl::ConditionalBranch | FlowControl::Call => pending.extend([next, target]),
            FlowControl::UnconditionalBranch => pending.push_back(target),
            _ => {}
        }
    }
    Some(false)
}

#[cfg(test)]
mod tests {
    use super::leads_to_atomic;

    /// `code` starts a page, and the fault is `at` bytes into it.
    fn is_atomic(code: &[u8], at: u64) -> bool {
        let read = |_, page: &mut [u8]| {
            page.fill(0xc3);
            page[..code.len()].copy_from_slice(code);
            true
        };
        leads_to_atomic(0x10000 + at, read).unwrap()
    }

    #[test]
    fn locked_instructions_count_and_so_do_those_that_lead_to_one() {
        // lock xadd [rdi], rax
        assert!(is_atomic(&[0xf0, 0x48, 0x0f, 0xc1, 0x07], 0));
        // xchg [rdi], eax
        assert!(is_atomic(&[0x87, 0x07], 0));
        // mov eax, [rdi]; lea edx, [rax + 1]; lock cmpxchg [rdi], edx
        assert!(is_atomic(&[0x8b, 0x07, 0x8d, 0x50, 0x01, 0xf0, 0x0f, 0xb1, 0x17], 0));
        // again: lock inc dword [rdi]; mov [rsi], eax; jne again
        assert!(is_atomic(&[0xf0, 0xff, 0x07, 0x89, 0x06, 0x75, 0xf9], 3));
        // mov [rsi], eax; call add; ret; add: lock inc dword [rdi]
        assert!(is_atomic(&[0x89, 0x06, 0xe8, 1, 0, 0, 0, 0xc3, 0xf0, 0xff, 0x07], 0));
    }

    #[test]
    fn plain_accesses_and_fences_do_not() {
        // again: add dword [rdi], 1; jmp again
        assert!(!is_atomic(&[0x83, 0x07, 0x01, 0xeb, 0xfb], 0));
        // mov eax, [rdi]; ret; lock cmpxchg [rdi], edx
        assert!(!is_atomic(&[0x8b, 0x07, 0xc3, 0xf0, 0x0f, 0xb1, 0x17], 0));
        // mov [rdi], eax; lock or dword [rsp], 0
        assert!(!is_atomic(&[0x89, 0x07, 0xf0, 0x83, 0x0c, 0x24, 0x00], 0));
    }
}
