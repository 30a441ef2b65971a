//! Hijacks a stopped thread to make calls in the target.
//!
//! Its state is first saved on its stack, below the red zone, as a signal frame. Whatever it is
//! then made to run returns to `rt_sigreturn`, which restores all of that without the injector.

use std::time::Instant;

use super::program::Program;
use crate::arch::{RED_ZONE, Registers, frame};
use crate::error::{RESTART, Result, refused};
use crate::remote::{Remote, SCRATCH_LEN};
use crate::tracee;
use crate::tracee::{Stop, Tracee};

/// All but SIGSETXID, by which glibc applies `setuid` to every thread.
const MOST_SIGNALS: u64 = !(1 << 32);

pub struct HijackedThread<'a> {
    pub remote: Remote<'a>,
    registers: Registers,
    vector_state: Vec<u8>,
    blocked: u64,
}

impl<'a> HijackedThread<'a> {
    pub fn new(tracee: &'a Tracee, program: &'a Program, deadline: Instant) -> Result<Self> {
        let (registers, memory) = (tracee.registers()?, &program.memory);
        let (vector_state, blocked) = (tracee.vector_state()?, tracee.blocked_signals()?);
        let saved = frame::vector_state(&vector_state)
            .ok_or_else(|| refused!("its vector registers cannot be saved; {RESTART}"))?;
        let scratch = registers.sp().wrapping_sub(RED_ZONE + SCRATCH_LEN);
        let saved_at = scratch.wrapping_sub(saved.len() as u64) & !63;
        let sp = frame::below(saved_at);
        memory.write(saved_at, &saved)?;
        let frame = frame::build(program.signal_return, restarted(registers), blocked, saved_at);
        memory.write(sp, &frame)?;

        let calling = registers.with_harmless_call(program.syscall_and_return, sp);
        tracee.set_registers(calling)?;
        tracee.set_blocked_signals(MOST_SIGNALS)?;
        let remote = Remote { tracee, memory, registers: calling, scratch, deadline };
        Ok(Self { remote, registers, vector_state, blocked })
    }

    /// Better than leaving it to the frame, after which the kernel no longer knows how much of a
    /// timeout is left. It works only between the injector's calls.
    pub fn restore(self) -> Result<()> {
        let tracee = self.remote.tracee;
        let Some(stop @ (Stop::SystemCall | Stop::Interrupt)) = tracee.stop() else {
            return Ok(());
        };
        if tracee.registers()?.sp() != self.remote.registers.sp() {
            return Ok(());
        }
        // Only from this kind of stop does the kernel restart a system call.
        tracee.interrupt().and_then(|()| tracee.resume(stop))?;
        if matches!(tracee.next_stop(self.remote.deadline)?, Stop::Interrupt | Stop::Group) {
            tracee.set_vector_state(&self.vector_state)?;
            tracee.set_blocked_signals(self.blocked)?;
            tracee.set_registers(self.registers)?;
        }
        Ok(())
    }
}

/// A frame cannot say that a system call was interrupted, so it makes the call again.
fn restarted(registers: Registers) -> Registers {
    if tracee::was_waiting(&registers) { registers.repeating_system_call() } else { registers }
}
