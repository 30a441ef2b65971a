//! Stops a thread at a point where it can call `pthread_create`, which allocates and takes locks.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use libc::*;
use utpx_linux::process::ProcessHandle;
use utpx_linux::procfs;
use utpx_linux::procfs::Region;

use super::program::Program;
use crate::arch::{Registers, frame};
use crate::error::{Error, RESTART, Result, failed, refused};
use crate::target::AuxVector;
use crate::tracee::Tracee;
use crate::{target, tracee};

/// For the saved state, and for `pthread_create` and an allocator.
const STACK_NEEDED: u64 = 48 << 10;

/// No allocator or loader sleeps in one of these.
const WAITS: &[c_long] = &[
    SYS_read,
    SYS_readv,
    SYS_recvfrom,
    SYS_recvmsg,
    SYS_accept,
    SYS_accept4,
    SYS_poll,
    SYS_ppoll,
    SYS_select,
    SYS_pselect6,
    SYS_epoll_wait,
    SYS_epoll_pwait,
    SYS_epoll_pwait2,
    SYS_nanosleep,
    SYS_clock_nanosleep,
    SYS_restart_syscall,
    SYS_pause,
    SYS_rt_sigsuspend,
    SYS_rt_sigtimedwait,
    SYS_wait4,
    SYS_waitid,
    SYS_flock,
    SYS_semop,
    SYS_semtimedop,
    SYS_msgrcv,
    SYS_ioctl,
];

/// Tries the threads in turn, and detaches at once from each that is not at one.
pub fn find(target: &ProcessHandle, program: &Program, deadline: Instant) -> Result<Tracee> {
    while Instant::now() < deadline {
        let mut threads = target::threads(target)?;
        let regions = procfs::regions(threads[0]).map_err(|_| Error::Gone)?;
        // Hijacking a sleeping thread costs the program nothing.
        threads.retain(|tid| target::state(*tid) != Some('D') && !is_in_other_call(*tid));
        threads.sort_by_cached_key(|tid| target::state(*tid) != Some('S'));
        for tid in threads {
            let Some(tracee) = Tracee::seize_and_interrupt(target, tid)? else { continue };
            let registers = match tracee.interrupted(deadline) {
                Err(Error::Gone) => continue,
                registers => registers?,
            };
            if AuxVector::read(tid)? != program.auxv {
                return Err(failed!("it has started another program; inject again"));
            }
            if is_safe(&tracee, &registers, program, &regions) {
                return Ok(tracee);
            }
        }
        thread::sleep(Duration::from_micros(200));
    }
    Err(refused!(
        "none of its threads leaves the C library, where calling into it is not safe; inject \
         again, or {RESTART}"
    ))
}

/// Stopping such a thread would be no use, and could cut a transfer short or restart its timeout.
fn is_in_other_call(tid: u32) -> bool {
    let line = std::fs::read_to_string(procfs::path(tid, "syscall")).unwrap_or_default();
    let number = line.split(' ').next().and_then(|number| number.parse::<c_long>().ok());
    target::state(tid) == Some('S')
        && number.is_some_and(|it| it >= 0 && it != SYS_futex && !WAITS.contains(&it))
}

fn is_safe(tracee: &Tracee, registers: &Registers, program: &Program, regions: &[Region]) -> bool {
    let may_hold_locks = program.locking_code.iter().any(|code| code.contains(&registers.pc()));
    (!may_hold_locks || waits_for_the_program(registers))
        && program.is_settled()
        && is_known_to_libc(tracee, registers, program)
        && own_stack(registers, regions).is_some_and(|used| !is_in_handler(tracee, program, used))
}

fn waits_for_the_program(registers: &Registers) -> bool {
    let Some(number) = registers.system_call() else { return false };
    // Locks wait with plain `FUTEX_WAIT`; joins, conditions and semaphores with this.
    let is_no_lock = registers.arguments()[1] as c_int & FUTEX_CMD_MASK == FUTEX_WAIT_BITSET;
    tracee::was_waiting(registers) && (WAITS.contains(&number) || number == SYS_futex && is_no_lock)
}

/// The child of a `vfork` or a raw `clone` uses the TCB of another thread.
fn is_known_to_libc(tracee: &Tracee, registers: &Registers, program: &Program) -> bool {
    // A debugger's description of the field, whose third number is its offset.
    let Some(field) = program.symbol("_thread_db_pthread_tid") else { return true };
    let offset = program.memory.int(field.wrapping_add(8));
    let id = offset
        .and_then(|at| program.memory.int(registers.thread_pointer().wrapping_add(at.into())));
    let own = target::status(tracee.tid, "NSpid");
    id.is_some() && id == own.and_then(|ids| ids.split_whitespace().next_back()?.parse().ok())
}

/// The part in use, if the thread is on the stack that it started with and that has room. A
/// coroutine's or a signal's stack has an unknown end.
fn own_stack(registers: &Registers, regions: &[Region]) -> Option<Range<u64>> {
    let Region { range, path, .. } =
        regions.iter().find(|it| it.range.contains(&registers.sp()))?;
    if path.as_os_str() == "[stack]" {
        // It grows as it is written to, or the write fails.
        return Some(registers.sp()..range.end);
    }
    // libc keeps a thread's TCB at the top of its stack.
    let used = registers.sp()..registers.thread_pointer();
    let is_own = !used.is_empty() && range.contains(&used.end);
    (is_own && registers.sp() - range.start >= STACK_NEEDED).then_some(used)
}

/// A handler may have interrupted anything. Its frame stays behind when it has returned, but then
/// no more signals are blocked than before it.
fn is_in_handler(tracee: &Tracee, program: &Program, stack: Range<u64>) -> bool {
    let Ok(blocked) = tracee.blocked_signals() else { return true };
    blocked != 0
        && frame::on_stack(&program.memory, stack).iter().any(|it| blocked & !it.blocked != 0)
}
