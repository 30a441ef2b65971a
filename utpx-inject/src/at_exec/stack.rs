//! Gives a program that has not run yet a new initial stack, which preloads the agent.
//!
//! The new one is built below the old, and takes effect with one write of the registers.

use std::time::Instant;

use goblin::elf::dynamic::DT_NEEDED;
use utpx_common::injection::{Arrival, MARKER};

use super::pending::{MAX_STRING, MAX_STRINGS};
use crate::agent::Agent;
use crate::arch::SYSCALL_AND_RETURN;
use crate::error::{RESTART, Result, failed, refused};
use crate::glibc::Image;
use crate::memory::{Memory, bytes_of};
use crate::remote::{Remote, SCRATCH_LEN};
use crate::target::AuxVector;
use crate::tracee::Tracee;
use crate::{Settings, glibc, seccomp};

const MAX_AUXILIARY: u64 = 64;

/// What the kernel has put on the stack.
struct InitialStack {
    /// Their number, the arguments and a null pointer.
    arguments: Vec<u64>,
    environment: Vec<u64>,
    /// A null pointer and the auxiliary vector.
    rest: Vec<u64>,
}

pub fn preload(tracee: &Tracee, agent: &Agent, settings: &Settings, end: Instant) -> Result<()> {
    let (auxv, memory) = (AuxVector::read(tracee.tid)?, Memory::open(tracee.tid)?);
    auxv.check()?;
    let loader = glibc::loader(&memory, &auxv)?;
    let registers = tracee.registers()?.outside_system_call();
    if Some(registers.pc()) != loader.entry {
        return Err(failed!("it was running before the injector was ready; inject by its pid"));
    }
    agent.check_glibc(loader.version(&memory))?;
    let needed = Image::program(&memory, &auxv).map(|it| it.names(&memory, DT_NEEDED));
    if needed.into_iter().flatten().any(|name| name.starts_with(b"libasan")) {
        return Err(refused!("it is built with a sanitizer; {RESTART}"));
    }
    seccomp::check(tracee, settings)?;
    let initial = InitialStack::read(&memory, registers.sp())
        .ok_or_else(|| refused!("its arguments cannot be read; {RESTART}"))?;
    let pc = loader.find_code(&memory, SYSCALL_AND_RETURN);
    let pc =
        pc.ok_or_else(|| refused!("its loader lacks code that the injector uses; {RESTART}"))?;

    // The loader starts from the stack pointer alone, so returning to it restores the thread.
    let sp = registers.sp() - 8;
    memory.write(sp, &registers.pc().to_le_bytes())?;
    let calling = registers.with_pc(pc).with_sp(sp);
    let scratch = sp - SCRATCH_LEN;
    let remote = Remote { tracee, memory: &memory, registers: calling, scratch, deadline: end };
    let file = remote.deliver(agent, Arrival::AtStart, settings)?;
    let built = initial.rebuild(&memory, scratch, file.path.as_bytes());
    let sp = built.inspect_err(|_| remote.close(file.descriptor))?;
    tracee.set_registers(registers.with_sp(sp))
}

impl InitialStack {
    fn read(memory: &Memory, at: u64) -> Option<Self> {
        let arguments = memory.words(at, memory.word(at)?.checked_add(2)?)?;
        let at = at + 8 * arguments.len() as u64;
        let environment = memory.pointers(at, MAX_STRINGS)?;
        let at = at + 8 * (environment.len() as u64 + 1);
        let mut rest = vec![0];
        for index in 0..MAX_AUXILIARY {
            let entry = memory.words(at + 16 * index, 2)?;
            rest.extend(&entry);
            if entry[0] == libc::AT_NULL {
                return Some(Self { arguments, environment, rest });
            }
        }
        None
    }

    /// Of two entries with one name, the loader takes the last.
    fn last_value(&self, memory: &Memory, prefix: &[u8]) -> Option<Vec<u8>> {
        let starts =
            |at: &&u64| memory.bytes(**at, prefix.len() as u64).is_some_and(|it| it == prefix);
        let entry = self.environment.iter().rfind(starts)?;
        memory.string(entry + prefix.len() as u64, MAX_STRING)
    }

    /// Returns the new stack pointer. The program's own variables stay, and two follow them.
    fn rebuild(self, memory: &Memory, below: u64, agent: &[u8]) -> Result<u64> {
        const PRELOAD: &[u8] = b"LD_PRELOAD=";
        let others = self.last_value(memory, PRELOAD).unwrap_or_default();
        let preload = [PRELOAD, &others, b":", agent, b"\0"].concat();
        let strings = [&preload, MARKER.as_bytes(), b"\0"].concat();
        let strings_at = below - strings.len() as u64;
        let added = vec![strings_at, strings_at + preload.len() as u64];
        let words = bytes_of(&[self.arguments, self.environment, added, self.rest].concat());
        let sp = (strings_at - words.len() as u64) & !15;
        memory.write(strings_at, &strings)?;
        memory.write(sp, &words).map(|()| sp)
    }
}
