//! Repeats the `exec` of a process that got past its first instruction before it was traced.
//!
//! That is done only while the loader is still mapping libraries: no code of the program's has run,
//! so nothing is done twice. The second `exec` is traced from its beginning.

use std::os::unix::ffi::OsStrExt;
use std::time::Instant;

use utpx_linux::{procfs, regular_file};

use super::pending::{self, MAX_STRING};
use crate::arch::SYSCALL_AND_RETURN;
use crate::error::Result;
use crate::glibc::Image;
use crate::memory::Memory;
use crate::remote::Remote;
use crate::target::AuxVector;
use crate::tracee::Tracee;
use crate::{glibc, target};

/// In `/proc/PID/stat`.
const INITIAL_STACK: usize = 28;

/// Leaves any other process as it is.
pub fn if_only_loading(tracee: &Tracee, deadline: Instant) -> Result<()> {
    let (auxv, memory) = (AuxVector::read(tracee.tid)?, Memory::open(tracee.tid)?);
    auxv.check()?;
    let (loader, registers) = (glibc::loader(&memory, &auxv)?, tracee.registers()?);
    let is_loading = Some(registers.pc()) != loader.entry
        && loader.code().any(|code| code.contains(&registers.pc()))
        && !has_usable_libc(&memory, &loader);
    let call = is_loading.then(|| same_call(tracee.tid, &memory, &auxv)).flatten();
    let Some(call) = call else { return Ok(()) };
    let Some(pc) = loader.find_code(&memory, SYSCALL_AND_RETURN) else { return Ok(()) };
    let calling = registers.with_pc(pc);
    let remote = Remote { tracee, memory: &memory, registers: calling, scratch: 0, deadline };
    match remote.call(libc::SYS_execve, &call)? {
        Ok(_) => Ok(()),
        Err(_) => tracee.set_registers(registers),
    }
}

/// Until libc is relocated, its pointers blocked offsets.
fn has_usable_libc(memory: &Memory, loader: &Image) -> bool {
    let Some(debug) = loader.symbol(memory, "_r_debug") else { return true };
    let libraries = glibc::libraries(memory, debug);
    libraries.iter().find(|it| it.is_named(memory, glibc::LIBC)).is_some_and(|libc| {
        let pointer = libc.symbol(memory, "stdout").and_then(|at| memory.word(at));
        pointer.is_none_or(|pointer| libc.code().any(|code| pointer > code.start))
    })
}

/// The arguments of an `execve` that gives the stack that the process has, if that is certain.
fn same_call(tid: u32, memory: &Memory, auxv: &AuxVector) -> Option<[u64; 3]> {
    let (path, stack) = (auxv.get(libc::AT_EXECFN), target::stat(tid, INITIAL_STACK)?);
    let (name, stack) = (memory.string(path, MAX_STRING)?, stack.parse::<u64>().ok()?);
    let argument = |index: u64| stack.wrapping_add(index.wrapping_add(1).wrapping_mul(8));
    let named = pending::open(tid, libc::AT_FDCWD, &name)?;
    let (program, _) = regular_file::locate(&procfs::path(tid, "exe")).ok()?;
    let mut first = 0;
    if !pending::is_same_file(&named, &program) {
        // The kernel has put a script's interpreter before it, and will again.
        let words = pending::interpreter(&named)?;
        let expected = words.iter().map(|word| word.as_bytes()).chain([&name[..]]);
        for (index, expected) in (0..).zip(expected) {
            let found = memory.string(memory.word(argument(index))?, MAX_STRING)?;
            first = (found == expected).then_some(index)?;
        }
    }
    Some([path, argument(first), argument(memory.word(stack)?.wrapping_add(1))])
}
