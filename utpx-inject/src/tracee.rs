//! One thread under `ptrace`.
//!
//! Stops are found by polling, never by `wait`. So no child's exit status is taken from the rest of
//! the process, and a signal that a thread stopped for is still delivered if the injector dies.

#![allow(unsafe_code)]

use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use utpx_linux::process::ProcessHandle;

use crate::arch::{self, Registers};
use crate::error::{Error, RESTART, Result, failed, forbidden};
use crate::target;

/// What an interrupted system call returns inside the kernel.
pub const RESTART_UNLESS_HANDLED: i64 = -514;
pub const RESTART_FROM_BLOCK: i64 = -516;
const RESTARTS: [i64; 4] = [-512, -513, RESTART_UNLESS_HANDLED, RESTART_FROM_BLOCK];

const MAX_VECTOR_STATE: usize = 64 << 10;
const PTRACE_SECCOMP_GET_FILTER: u32 = 0x420c;

/// The calls that fail with `EINTR` when their thread is merely stopped, having done nothing.
const NOT_RESTARTED: &[i64] = {
    use libc::*;
    &[
        SYS_epoll_wait,
        SYS_epoll_pwait,
        SYS_epoll_pwait2,
        SYS_rt_sigtimedwait,
        SYS_semop,
        SYS_semtimedop,
        SYS_io_getevents,
        SYS_io_uring_enter,
        SYS_accept,
        SYS_accept4,
        SYS_connect,
        SYS_read,
        SYS_readv,
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_recvmmsg,
        SYS_write,
        SYS_writev,
        SYS_sendto,
        SYS_sendmsg,
        SYS_sendmmsg,
        SYS_sendfile,
        SYS_splice,
    ]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Interrupt,
    /// The whole process is stopped by a signal.
    Group,
    SystemCall,
    Exec,
    Signal(i32),
}

/// Detached when dropped; if it is not stopped then, when the tracing thread ends.
pub struct Tracee {
    pub tid: u32,
}

/// Sleeps between polls, for longer each time, up to a millisecond.
pub struct Backoff(u32);

impl Backoff {
    pub fn new() -> Self {
        Self(0)
    }

    pub fn pause(&mut self) {
        self.0 += 1;
        thread::sleep(Duration::from_micros(u64::from(self.0 * self.0).min(1000)));
    }
}

impl Tracee {
    /// Does not stop the thread. Blocks while its process is in the middle of an `exec`.
    pub fn seize(tid: u32) -> Result<Self> {
        let options = Options::PTRACE_O_TRACESYSGOOD | Options::PTRACE_O_TRACEEXEC;
        match ptrace::seize(Pid::from_raw(tid.cast_signed()), options) {
            Ok(()) => Ok(Self { tid }),
            Err(_) if !target::is_alive(tid) => Err(Error::Gone),
            Err(_) => Err(target::check_free(tid).err().unwrap_or_else(forbidden)),
        }
    }

    /// Asks one of the target's threads to stop. `None` if it has ended.
    pub fn seize_and_interrupt(target: &ProcessHandle, tid: u32) -> Result<Option<Self>> {
        match Self::seize(tid) {
            Ok(tracee) if target.has_thread(tid) => Ok(tracee.interrupt().ok().map(|()| tracee)),
            Ok(_) | Err(Error::Gone) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub fn interrupt(&self) -> Result<()> {
        ptrace::interrupt(self.pid()).map_err(lost)
    }

    /// `None` while it runs.
    pub fn stop(&self) -> Option<Stop> {
        let info = ptrace::getsiginfo(self.pid()).ok()?;
        Some(match (info.si_code >> 8, info.si_signo) {
            (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Interrupt,
            (libc::PTRACE_EVENT_STOP, _) => Stop::Group,
            (libc::PTRACE_EVENT_EXEC, _) => Stop::Exec,
            (_, libc::SIGTRAP) if info.si_code == libc::SIGTRAP | 0x80 => Stop::SystemCall,
            (_, signal) => Stop::Signal(signal),
        })
    }

    pub fn next_stop(&self, deadline: Instant) -> Result<Stop> {
        let mut backoff = Backoff::new();
        loop {
            if let Some(stop) = self.stop() {
                return Ok(stop);
            }
            if backoff.0 > 8 && !target::is_alive(self.tid) {
                return Err(Error::Gone);
            }
            if Instant::now() > deadline {
                let tid = self.tid;
                return Err(failed!("its thread {tid} does not answer in time; inject again"));
            }
            backoff.pause();
        }
    }

    /// Waits for an interrupt to take effect, and makes sure that the thread will not notice it.
    pub fn interrupted(&self, deadline: Instant) -> Result<Registers> {
        loop {
            match self.next_stop(deadline)? {
                Stop::Interrupt => break,
                Stop::Group => return Err(target::stopped()),
                Stop::Exec => return Err(failed!("it has started another program; inject again")),
                // Any stop uses up an interrupt.
                other => self.interrupt().and_then(|()| self.resume(other))?,
            }
        }
        let mut registers = self.registers()?;
        if registers.result() == -i64::from(libc::EINTR)
            && registers.system_call().is_some_and(|number| NOT_RESTARTED.contains(&number))
        {
            registers = registers.with_result(RESTART_UNLESS_HANDLED);
            self.set_registers(registers)?;
        }
        Ok(registers)
    }

    pub fn resume(&self, from: Stop) -> Result<()> {
        self.restart(libc::PTRACE_CONT, from)
    }

    pub fn resume_to_system_call(&self, from: Stop) -> Result<()> {
        self.restart(libc::PTRACE_SYSCALL, from)
    }

    /// nix has no names for real-time signals.
    fn restart(&self, request: u32, from: Stop) -> Result<()> {
        let signal = if let Stop::Signal(signal) = from { signal as usize } else { 0 };
        // SAFETY: the requests that resume a thread take no pointers.
        unsafe { self.request(request, 0, signal) }.map(drop).map_err(lost)
    }

    pub fn registers(&self) -> Result<Registers> {
        Registers::read(self.pid()).map_err(lost)
    }

    pub fn set_registers(&self, registers: Registers) -> Result<()> {
        registers.write(self.pid()).map_err(lost)
    }

    pub fn vector_state(&self) -> Result<Vec<u8>> {
        let mut state = vec![0u8; MAX_VECTOR_STATE];
        let mut room = libc::iovec { iov_base: state.as_mut_ptr().cast(), iov_len: state.len() };
        // SAFETY: the kernel writes at most that many bytes there, and stores how many.
        unsafe {
            self.request(libc::PTRACE_GETREGSET, arch::VECTOR_REGSET, &raw mut room as usize)
        }
        .map_err(lost)?;
        state.truncate(room.iov_len);
        Ok(state)
    }

    pub fn set_vector_state(&self, state: &[u8]) -> Result<()> {
        let mut whole =
            libc::iovec { iov_base: state.as_ptr().cast_mut().cast(), iov_len: state.len() };
        // SAFETY: the kernel only reads the bytes.
        unsafe {
            self.request(libc::PTRACE_SETREGSET, arch::VECTOR_REGSET, &raw mut whole as usize)
        }
        .map(drop)
        .map_err(lost)
    }

    pub fn blocked_signals(&self) -> Result<u64> {
        let mut mask = 0u64;
        // SAFETY: the kernel writes a mask of that size.
        unsafe { self.request(libc::PTRACE_GETSIGMASK, 8, &raw mut mask as usize) }
            .map_err(lost)?;
        Ok(mask)
    }

    pub fn set_blocked_signals(&self, mask: u64) -> Result<()> {
        // SAFETY: the kernel reads a mask of that size.
        unsafe { self.request(libc::PTRACE_SETSIGMASK, 8, &raw const mask as usize) }
            .map(drop)
            .map_err(lost)
    }

    /// Each instruction is one word.
    pub fn seccomp_filter(&self, index: usize) -> nix::Result<Vec<u64>> {
        let mut filter = vec![0u64; libc::BPF_MAXINSNS as usize];
        // SAFETY: no filter is longer than that.
        let len =
            unsafe { self.request(PTRACE_SECCOMP_GET_FILTER, index, filter.as_mut_ptr() as usize) };
        filter.truncate(len? as usize);
        Ok(filter)
    }

    /// # Safety
    ///
    /// `data` must be what `request` takes.
    unsafe fn request(&self, request: u32, address: usize, data: usize) -> nix::Result<i64> {
        // SAFETY: the caller's promise.
        Errno::result(unsafe { libc::ptrace(request, self.tid, address, data) })
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.tid.cast_signed())
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        if let Some(stop) = self.stop() {
            // This fails only if the thread has been killed.
            let _ = self.restart(libc::PTRACE_DETACH, stop);
        }
    }
}

/// Whether the thread was asleep in a system call, which it will make again.
pub fn was_waiting(registers: &Registers) -> bool {
    registers.system_call().is_some() && RESTARTS.contains(&registers.result())
}

fn lost(errno: Errno) -> Error {
    match errno {
        Errno::ESRCH => Error::Gone,
        _ => failed!("ptrace fails: {errno}; {RESTART}"),
    }
}
