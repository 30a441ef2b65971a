//! The code that the injector puts in a target, and the mailbox through which it hears back.

#![allow(unsafe_code)]

use std::arch::global_asm;
use std::mem::offset_of;
use std::slice;
use std::time::Instant;

use nix::errno::Errno;
use utpx_common::injection::{self, ENTRY_SYMBOL, MESSAGE_LEN, Site, state};
use utpx_model::text;

use super::program::Program;
use crate::Settings;
use crate::error::{Error, RESTART, Result, failed};
use crate::memory::{Memory, PAGE, bytes_of};
use crate::remote::{Delivered, Remote};
use crate::tracee::{Backoff, Registers};

/// More than any library has functions.
const MAX_SITES: u32 = 8192;

/// What the code is given, in the pages after its own.
#[repr(C)]
struct Table {
    /// In the order of [`FUNCTIONS`].
    functions: [u64; FUNCTIONS.len()],
    descriptor: u64,
    inode: u64,
    thread: u64,
    path: [u8; 64],
    entry_name: [u8; 32],
    file_status: libc::stat,
    mailbox: injection::Mailbox,
}

const FUNCTIONS: [&str; 7] = [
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
    // On the borrowed thread, with the table in rdi: starts the loading thread, and keeps errno.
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

/// The code, and the offset at which the borrowed thread is done.
fn code() -> (&'static [u8], u64) {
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

/// Has the thread start another, which loads the agent from `file` and closes that.
pub fn start_loader<'a>(
    remote: &Remote<'_>,
    program: &'a Program,
    file: &Delivered,
    settings: &Settings,
) -> Result<Mailbox<'a>> {
    let give_up = |_: &Error| remote.close(file.descriptor);
    let start = place(remote, program, file, settings).inspect_err(give_up)?;
    let table = start + PAGE;
    remote.tracee.set_registers(Registers { rip: start, rdi: table, ..remote.registers })?;
    let error = loop {
        let registers = remote.finish_system_call()?;
        if registers.rip == start + code().1 {
            break registers.rdi as i32;
        }
    };
    if error != 0 {
        remote.close(file.descriptor);
        let cause = Errno::from_raw(error).desc();
        return Err(failed!("it cannot start a thread: {cause}; raise its limit on threads"));
    }
    Ok(Mailbox { memory: &program.memory, at: table + offset_of!(Table, mailbox) as u64 })
}

fn place(
    remote: &Remote<'_>,
    program: &Program,
    file: &Delivered,
    settings: &Settings,
) -> Result<u64> {
    let find = |name: &&str| {
        program.symbol(name).ok_or_else(|| failed!("it has no {name} to call; {RESTART}"))
    };
    let functions = FUNCTIONS.iter().map(find).collect::<Result<Vec<_>>>()?;
    let mut table = vec![0; size_of::<Table>()];
    for (offset, bytes) in [
        (offset_of!(Table, functions), &bytes_of(&functions)[..]),
        (offset_of!(Table, descriptor), &file.descriptor.to_le_bytes()),
        (offset_of!(Table, inode), &file.inode.to_le_bytes()),
        (offset_of!(Table, path), file.path.as_bytes()),
        (offset_of!(Table, entry_name), ENTRY_SYMBOL.as_bytes()),
        (offset_of!(Table, mailbox.settings), &settings.text()),
    ] {
        table[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    let [writable, runnable, private] = [
        libc::PROT_READ | libc::PROT_WRITE,
        libc::PROT_READ | libc::PROT_EXEC,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
    ]
    .map(|flags| flags as u64);
    let arguments = [0, PAGE + table.len() as u64, writable, private, u64::MAX, 0];
    let start = remote.require("mmap", libc::SYS_mmap, &arguments)?;
    remote.memory.write(start, code().0)?;
    remote.memory.write(start + PAGE, &table)?;
    remote.require("mprotect", libc::SYS_mprotect, &[start, PAGE, runnable])?;
    Ok(start)
}

pub struct Mailbox<'a> {
    memory: &'a Memory,
    at: u64,
}

macro_rules! field {
    ($mailbox:expr, $name:ident) => {
        $mailbox.at + offset_of!(injection::Mailbox, $name) as u64
    };
}

impl Mailbox<'_> {
    /// Returns the first state after `current`.
    pub fn wait(&self, current: u32, deadline: Instant) -> Result<u32> {
        let mut backoff = Backoff::new();
        while Instant::now() < deadline {
            match self.memory.int(field!(self, state)).ok_or(Error::Gone)? {
                state if state == current => backoff.pause(),
                state => return Ok(state),
            }
        }
        Err(failed!("the agent has not loaded in time, as the loader is busy; inject again"))
    }

    pub fn sites(&self) -> Result<Vec<Site>> {
        const WORDS: usize = size_of::<Site>() / 8;
        let read = || {
            let count = self.memory.int(field!(self, site_count)).filter(|it| *it <= MAX_SITES)?;
            let first = self.memory.word(field!(self, sites))?;
            self.memory.words(first, u64::from(count) * WORDS as u64)
        };
        let words =
            read().ok_or_else(|| failed!("the agent's patches are unreadable; {RESTART}"))?;
        let site = |&[at, jump, ref moves @ ..]: &[u64; WORDS]| Site { at, jump, moves: *moves };
        Ok(words.as_chunks().0.iter().map(site).collect())
    }

    pub fn answer(&self) -> Result<()> {
        self.memory.write(field!(self, state), &state::ANSWERED.to_le_bytes())
    }

    pub fn message(&self) -> String {
        text::plain(&self.memory.string(field!(self, message), MESSAGE_LEN).unwrap_or_default())
    }
}
