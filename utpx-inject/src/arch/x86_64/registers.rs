//! A stopped thread's general registers, named by their roles.

use nix::sys::ptrace;
use nix::unistd::Pid;

/// In `orig_rax`, when the thread is not in a system call.
const NO_CALL: u64 = u64::MAX;
const SYSCALL_LEN: u64 = 2;
/// The trap and direction flags, which must be clear at a function's entry.
const UNUSUAL_FLAGS: u64 = 1 << 8 | 1 << 10;

#[derive(Clone, Copy)]
pub struct Registers(pub(super) libc::user_regs_struct);

impl Registers {
    pub fn read(tid: Pid) -> nix::Result<Self> {
        ptrace::getregs(tid).map(Self)
    }

    pub fn write(self, tid: Pid) -> nix::Result<()> {
        ptrace::setregs(tid, self.0)
    }

    pub fn pc(&self) -> u64 {
        self.0.rip
    }

    pub fn sp(&self) -> u64 {
        self.0.rsp
    }

    pub fn thread_pointer(&self) -> u64 {
        self.0.fs_base
    }

    /// The number of the system call that the thread is in.
    pub fn system_call(&self) -> Option<i64> {
        (self.0.orig_rax != NO_CALL).then_some(self.0.orig_rax.cast_signed())
    }

    /// The first arguments of a function or a system call.
    pub fn arguments(&self) -> [u64; 2] {
        [self.0.rdi, self.0.rsi]
    }

    pub fn result(&self) -> i64 {
        self.0.rax.cast_signed()
    }

    pub fn with_pc(mut self, pc: u64) -> Self {
        self.0.rip = pc;
        self
    }

    pub fn with_sp(mut self, sp: u64) -> Self {
        self.0.rsp = sp;
        self
    }

    pub fn with_first_argument(mut self, argument: u64) -> Self {
        self.0.rdi = argument;
        self
    }

    pub fn with_result(mut self, result: i64) -> Self {
        self.0.rax = result.cast_unsigned();
        self
    }

    /// Keeps the kernel from restarting the system call that the thread was in.
    pub fn outside_system_call(mut self) -> Self {
        self.0.orig_rax = NO_CALL;
        self
    }

    /// Prepares a system call for the next `syscall` instruction.
    pub fn with_system_call(self, number: i64, [rdi, rsi, rdx, r10, r8, r9]: [u64; 6]) -> Self {
        let (rax, orig_rax) = (number.cast_unsigned(), NO_CALL);
        Self(libc::user_regs_struct { rax, orig_rax, rdi, rsi, rdx, r10, r8, r9, ..self.0 })
    }

    /// Prepares a `getpid` at `pc`, on the stack at `sp`: harmless, if the injector dies next.
    pub fn with_harmless_call(self, pc: u64, sp: u64) -> Self {
        let mut calling = self.with_pc(pc).with_sp(sp).outside_system_call();
        calling.0.eflags &= !UNUSUAL_FLAGS;
        calling.0.rax = libc::SYS_getpid as u64;
        calling
    }

    /// Steps back to make the interrupted system call again.
    pub fn repeating_system_call(mut self) -> Self {
        self.0.rip -= SYSCALL_LEN;
        self.0.rax = self.0.orig_rax;
        self
    }
}
