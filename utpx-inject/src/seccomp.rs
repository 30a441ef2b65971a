//! Works out what a thread's seccomp filters would do to the calls of the injector and the agent.

use libc::*;
use nix::errno::Errno;
use utpx_common::settings::Faults;

use crate::error::{RESTART, Result, refused};
use crate::tracee::Tracee;
use crate::{Settings, arch, target};

const MAX_FILTERS: usize = 256;
/// Enough for each instruction of the longest filter, many times over.
const MAX_STEPS: usize = 1 << 18;

const THREAD: c_int = CLONE_VM
    | CLONE_FS
    | CLONE_FILES
    | CLONE_SIGHAND
    | CLONE_THREAD
    | CLONE_SYSVSEM
    | CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_CLEARTID;

/// A call, and the one argument that filters are known to look at.
type Call = (&'static str, c_long, Option<(u32, u32)>);

macro_rules! calls {
    ($($name:ident $([$index:literal] = $value:expr)?),+ $(,)?) => {
        &[$((stringify!($name), $name, calls!(@argument $($index, $value)?))),+]
    };
    (@argument) => { None };
    (@argument $index:literal, $value:expr) => { Some(($index, $value as u32)) };
}

const NEEDED: &[Call] = calls![
    SYS_memfd_create,
    SYS_access,
    SYS_openat,
    SYS_read,
    SYS_write,
    SYS_close,
    SYS_fstat,
    SYS_newfstatat,
    SYS_mmap[2] = PROT_READ | PROT_EXEC,
    SYS_mprotect[2] = PROT_READ | PROT_EXEC,
    SYS_munmap,
    SYS_msync,
    SYS_clone[0] = THREAD,
    SYS_futex,
    SYS_getpid,
    SYS_gettid,
    SYS_exit,
    SYS_rt_sigprocmask,
    SYS_rt_sigreturn,
    SYS_clock_nanosleep,
];

/// These may fail, but must not end the process.
const TRIED: &[Call] = calls![
    SYS_clone3,
    SYS_rseq,
    SYS_set_robust_list,
    SYS_restart_syscall,
    SYS_brk,
    SYS_mremap,
    SYS_madvise,
    SYS_statx,
    SYS_readlink,
    SYS_getcwd,
    SYS_lseek,
    SYS_pread64,
    SYS_pwrite64,
    SYS_ftruncate,
    SYS_fallocate,
    SYS_close_range,
    SYS_getrandom,
    SYS_prlimit64,
    SYS_sched_getaffinity,
    SYS_sched_yield,
    SYS_clock_gettime,
    SYS_rt_sigaction,
    SYS_fcntl[1] = F_DUPFD_CLOEXEC,
    SYS_fcntl[1] = F_ADD_SEALS,
    SYS_prctl[0] = PR_SET_NAME,
];

/// One request stands for the userfaultfd's.
const USERFAULTFD: &[Call] = calls![SYS_userfaultfd, SYS_ioctl[1] = 0xc018_aa3f_u32];

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Allowed,
    Denied,
    Fatal,
}

/// How many filters a thread has, if it is confined at all.
pub fn confinement(tid: u32) -> Option<String> {
    target::status(tid, "Seccomp").filter(|mode| mode != "0")?;
    Some(target::status(tid, "Seccomp_filters").unwrap_or_default())
}

/// The thread is stopped.
pub fn check(tracee: &Tracee, settings: &Settings) -> Result<()> {
    if confinement(tracee.tid).is_none() {
        return Ok(());
    }
    let mut filters = Vec::new();
    for index in 0..MAX_FILTERS {
        match tracee.seccomp_filter(index) {
            Ok(filter) => filters.push(filter),
            Err(Errno::ENOENT) => break,
            Err(errno) => {
                return Err(refused!(
                    "it is confined by seccomp, and its filter cannot be read ({}); inject with \
                     CAP_SYS_ADMIN and with no filter of your own, or {RESTART}",
                    errno.desc()
                ));
            }
        }
    }
    let userfaultfd = if settings.faults == Some(Faults::Mprotect) { &[] } else { USERFAULTFD };
    for (calls, limit, remedy) in [
        (NEEDED, Verdict::Allowed, "allow that call"),
        (TRIED, Verdict::Denied, "allow that call"),
        (userfaultfd, Verdict::Denied, "use `--faults mprotect`"),
    ] {
        for call in calls {
            let worst = filters.iter().map(|filter| evaluate(filter, call)).max();
            if let Some(verdict) = worst.filter(|verdict| *verdict > limit) {
                let does = if verdict == Verdict::Fatal { "kill it for" } else { "deny" };
                let name = call.0.trim_start_matches("SYS_");
                return Err(refused!("its seccomp filter would {does} {name}; {remedy}"));
            }
        }
    }
    Ok(())
}

/// The classic BPF machine. `None` is a value that could be anything.
#[derive(Clone, Copy, Default)]
struct Machine {
    next: usize,
    a: Option<u32>,
    x: Option<u32>,
    cells: [Option<u32>; 16],
}

/// The worst that the filter can answer, whatever the other arguments are.
fn evaluate(filter: &[u64], &(_, number, argument): &Call) -> Verdict {
    let data = |offset| match (offset, argument) {
        (0, _) => Some(number as u32),
        (4, _) => Some(arch::AUDIT_ARCH),
        (_, Some((index, value))) if offset / 8 == 2 + index => {
            Some(if offset % 8 == 0 { value } else { 0 })
        }
        _ => None,
    };
    let (mut paths, mut worst) = (vec![Machine::default()], Verdict::Allowed);
    for _ in 0..MAX_STEPS {
        let Some(mut it) = paths.pop() else { return worst };
        let Some(word) = filter.get(it.next) else { break };
        let (code, k) = (*word as u32 & 0xffff, (word >> 32) as u32);
        let operand = if code & BPF_X == 0 { Some(k) } else { it.x };
        let cell = k as usize % it.cells.len();
        let loaded = match code & 0xe0 {
            BPF_IMM => Some(k),
            BPF_ABS => data(k),
            BPF_MEM => it.cells[cell],
            _ => Some(size_of::<seccomp_data>() as u32),
        };
        it.next += 1;
        match code & 7 {
            BPF_LD => it.a = loaded,
            BPF_LDX => it.x = loaded,
            BPF_ST => it.cells[cell] = it.a,
            BPF_STX => it.cells[cell] = it.x,
            BPF_ALU => it.a = it.a.zip(operand).and_then(|(a, b)| compute(code & 0xf0, a, b)),
            BPF_JMP if code & 0xf0 == BPF_JA => it.next += k as usize,
            BPF_JMP => {
                let [_, _, yes, no, ..] = word.to_le_bytes().map(usize::from);
                let holds = it.a.zip(operand).map(|(a, b)| compare(code & 0xf0, a, b));
                paths.extend(holds.is_none().then_some(Machine { next: it.next + yes, ..it }));
                it.next += if holds == Some(true) { yes } else { no };
            }
            BPF_RET => {
                worst = worst.max(verdict(if code & 0x18 == 0 { Some(k) } else { it.a }));
                continue;
            }
            _ if code & 0x80 == 0 => it.x = it.a,
            _ => it.a = it.x,
        }
        paths.push(it);
    }
    Verdict::Fatal
}

fn compute(operation: u32, a: u32, b: u32) -> Option<u32> {
    match operation {
        BPF_ADD => Some(a.wrapping_add(b)),
        BPF_SUB => Some(a.wrapping_sub(b)),
        BPF_MUL => Some(a.wrapping_mul(b)),
        BPF_DIV => a.checked_div(b),
        BPF_OR => Some(a | b),
        BPF_AND => Some(a & b),
        BPF_XOR => Some(a ^ b),
        BPF_LSH => a.checked_shl(b),
        BPF_RSH => a.checked_shr(b),
        _ => None,
    }
}

fn compare(operation: u32, a: u32, b: u32) -> bool {
    match operation {
        BPF_JEQ => a == b,
        BPF_JGT => a > b,
        BPF_JGE => a >= b,
        _ => a & b != 0,
    }
}

fn verdict(answer: Option<u32>) -> Verdict {
    const USER_NOTIFICATION: u32 = 0x7fc0_0000;
    match answer.map(|answer| answer & SECCOMP_RET_ACTION_FULL) {
        Some(SECCOMP_RET_ALLOW | SECCOMP_RET_LOG) => Verdict::Allowed,
        Some(SECCOMP_RET_ERRNO | SECCOMP_RET_TRACE | USER_NOTIFICATION) => Verdict::Denied,
        _ => Verdict::Fatal,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn instruction(code: u32, yes: u64, no: u64, k: u32) -> u64 {
        u64::from(code) | yes << 16 | no << 24 | u64::from(k) << 32
    }

    /// Docker's rule for `clone`, with a kill in place of its error.
    #[test]
    fn a_known_argument_decides_and_an_unknown_one_gives_the_worse_answer() {
        let filter = [
            instruction(BPF_LD | BPF_ABS, 0, 0, 0),
            instruction(BPF_JMP | BPF_JEQ, 0, 5, SYS_clone as u32),
            instruction(BPF_LD | BPF_ABS, 0, 0, 16),
            instruction(BPF_ALU | BPF_AND, 0, 0, 0x7e02_0000),
            instruction(BPF_JMP | BPF_JEQ, 0, 1, 0),
            instruction(BPF_RET, 0, 0, SECCOMP_RET_ALLOW),
            instruction(BPF_RET, 0, 0, SECCOMP_RET_KILL_PROCESS),
            instruction(BPF_RET, 0, 0, SECCOMP_RET_ERRNO | 1),
        ];
        let calls: &[Call] =
            calls![SYS_clone[0] = THREAD, SYS_clone[0] = CLONE_NEWNS, SYS_clone, SYS_userfaultfd];
        let verdicts: Vec<_> = calls.iter().map(|call| evaluate(&filter, call)).collect();
        assert_eq!(verdicts, [Verdict::Allowed, Verdict::Fatal, Verdict::Fatal, Verdict::Denied]);
    }
}
