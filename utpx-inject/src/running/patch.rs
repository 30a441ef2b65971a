//! Writes the agent's patches while every thread is stopped.
//!
//! A thread inside the bytes of a patch is moved to the agent's copy of them first. That copy is
//! right with or without the patch, and hooks pass calls on until all are in, so any step may be
//! the last.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use utpx_common::injection::{JUMP_LEN, Site};
use utpx_linux::process::ProcessHandle;
use utpx_linux::procfs;

use crate::arch::{Registers, frame};
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::target;
use crate::tracee::Tracee;

/// The longest that the process is paused for a thread that does not stop.
const PAUSE_LIMIT: Duration = Duration::from_secs(2);

pub fn apply(target: &ProcessHandle, memory: &Memory, sites: &[Site]) -> Result<()> {
    let moves = sites.iter().flat_map(|site| {
        (1..).zip(site.moves).map(|(offset, to)| (site.at.wrapping_add(offset), to))
    });
    let moves: HashMap<u64, u64> = moves.filter(|(_, to)| *to != 0).collect();

    let threads = stop_all(target)?;
    let (first, _) = threads.first().ok_or(Error::Gone)?;
    let regions = procfs::regions(first.tid).map_err(|_| Error::Gone)?;
    let ends: BTreeMap<_, _> = regions.iter().map(|it| (it.range.start, it.range.end)).collect();
    for (tracee, registers) in &threads {
        if let Some(to) = moves.get(&registers.pc()) {
            tracee.set_registers(registers.with_pc(*to))?;
        }
        // A signal handler may be about to return there.
        let end = ends.range(..=registers.sp()).next_back().map_or(0, |(_, end)| *end);
        for frame in frame::on_stack(memory, registers.sp()..end) {
            if let Some(to) = moves.get(&frame.instruction) {
                memory.write(frame.slot, &to.to_le_bytes())?;
            }
        }
    }
    sites.iter().try_for_each(|site| memory.write(site.at, &site.jump.to_le_bytes()[..JUMP_LEN]))
}

/// Repeats until a round finds no new thread.
fn stop_all(target: &ProcessHandle) -> Result<Vec<(Tracee, Registers)>> {
    let deadline = Instant::now() + PAUSE_LIMIT;
    let (mut seen, mut stopped) = (HashSet::new(), Vec::new());
    loop {
        let new: Vec<_> =
            target::threads(target)?.into_iter().filter(|tid| seen.insert(*tid)).collect();
        if new.is_empty() {
            return Ok(stopped);
        }
        let caught: Vec<_> =
            new.into_iter().map(|tid| Tracee::seize_and_interrupt(target, tid)).collect();
        // Each is waited for even after a failure, so that its system call is restarted.
        let mut outcome = Ok(());
        for tracee in caught.into_iter().filter_map(Result::transpose) {
            match tracee.and_then(|tracee| Ok((tracee.interrupted(deadline)?, tracee))) {
                Ok((registers, tracee)) => stopped.push((tracee, registers)),
                Err(Error::Gone) => {}
                Err(Error::Refused(why) | Error::Failed(why)) => outcome = Err(Error::Failed(why)),
            }
        }
        outcome?;
    }
}
