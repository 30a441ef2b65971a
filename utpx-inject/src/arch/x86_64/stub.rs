//! The machine code that the injector copies into a target, to load the agent on a new thread.

#![allow(unsafe_code)]

use std::arch::global_asm;
use std::mem::offset_of;
use std::slice;

use utpx_common::injection::{self, MESSAGE_LEN, state};

/// What the code is given, in the pages after its own.
#[repr(C)]
pub struct Table {
    /// In the order of [`FUNCTIONS`].
    pub functions: [u64; FUNCTIONS.len()],
    pub descriptor: u64,
    pub inode: u64,
    thread: u64,
    pub path: [u8; 64],
    pub entry_name: [u8; 32],
    file_status: libc::stat,
    pub mailbox: injection::Mailbox,
}

pub const FUNCTIONS: [&str; 7] = [
    "__errno_location",
    "pthread_create",
    "pthread_self",
    "pthread_detach",
    "dlopen",
    "dlsym",
    "dlerror",
];

global_asm!(
    ".pushsection .rodata",
    ".globl utpx_stub_start, utpx_stub_done, utpx_stub_end",
    ".hidden utpx_stub_start, utpx_stub_done, utpx_stub_end",
    // On the hijacked thread, with the table in rdi: starts the loading thread, and keeps errno.
    "utpx_stub_start:",
    "push rax",
    "mov rbx, rdi",
    "call [rbx]",
    "mov rbp, rax",
    "mov r12d, [rbp]",
    "lea rdi, [rbx + {thread}]",
    "xor esi, esi",
    "lea rdx, [rip + 2f]",
    "mov rcx, rbx",
    "call [rbx + 8]",
    "mov [rbp], r12d",
    // A last system call shows the injector the result.
    "mov edi, eax",
    "pop rax",
    "mov eax, {getpid}",
    "syscall",
    "utpx_stub_done:",
    "ret",
    // The loading thread. An earlier injection may have loaded the agent already.
    "2:",
    "endbr64",
    "push rbx",
    "push r12",
    "push rax",
    "mov rbx, rdi",
    "call [rbx + 16]",
    "mov rdi, rax",
    "call [rbx + 24]",
    "xor edi, edi",
    "lea rsi, [rbx + {entry_name}]",
    "call [rbx + 40]",
    "test rax, rax",
    "jnz 3f",
    "lea rdi, [rbx + {path}]",
    "mov esi, {now_and_global}",
    "call [rbx + 32]",
    "test rax, rax",
    "jz 3f",
    "mov rdi, rax",
    "lea rsi, [rbx + {entry_name}]",
    "call [rbx + 40]",
    "3:",
    "mov r12, rax",
    // It closes the agent's file, unless the program has put another in its place.
    "mov edi, [rbx + {descriptor}]",
    "lea rsi, [rbx + {file_status}]",
    "mov eax, {fstat}",
    "syscall",
    "mov rax, [rbx + {found_inode}]",
    "cmp rax, [rbx + {inode}]",
    "jne 4f",
    "mov eax, {close}",
    "syscall",
    "4:",
    "test r12, r12",
    "jz 5f",
    "lea rdi, [rbx + {mailbox}]",
    "call r12",
    "jmp 8f",
    // It passes on the loader's message.
    "5:",
    "call [rbx + 48]",
    "test rax, rax",
    "jz 7f",
    "xor ecx, ecx",
    "6:",
    "mov dl, [rax + rcx]",
    "mov [rbx + rcx + {message}], dl",
    "inc ecx",
    "test dl, dl",
    "jz 7f",
    "cmp ecx, {message_room}",
    "jb 6b",
    "7:",
    "mov dword ptr [rbx + {state}], {failed}",
    "8:",
    "pop rax",
    "pop r12",
    "pop rbx",
    "ret",
    "utpx_stub_end:",
    ".popsection",
    thread = const offset_of!(Table, thread),
    entry_name = const offset_of!(Table, entry_name),
    path = const offset_of!(Table, path),
    descriptor = const offset_of!(Table, descriptor),
    inode = const offset_of!(Table, inode),
    file_status = const offset_of!(Table, file_status),
    found_inode = const offset_of!(Table, file_status.st_ino),
    mailbox = const offset_of!(Table, mailbox),
    state = const offset_of!(Table, mailbox.state),
    message = const offset_of!(Table, mailbox.message),
    message_room = const MESSAGE_LEN - 1,
    failed = const state::FAILED,
    now_and_global = const libc::RTLD_NOW | libc::RTLD_GLOBAL,
    getpid = const libc::SYS_getpid,
    fstat = const libc::SYS_fstat,
    close = const libc::SYS_close,
);

/// The code, and the offset at which the hijacked thread is done.
pub fn code() -> (&'static [u8], u64) {
    unsafe extern "C" {
        static utpx_stub_start: u8;
        static utpx_stub_done: u8;
        static utpx_stub_end: u8;
    }
    let start = &raw const utpx_stub_start;
    let offset = |label: *const u8| label as usize - start as usize;
    // SAFETY: the labels enclose constant bytes of one section.
    let code = unsafe { slice::from_raw_parts(start, offset(&raw const utpx_stub_end)) };
    (code, offset(&raw const utpx_stub_done) as u64)
}
