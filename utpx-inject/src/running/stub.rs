//! Runs the loader stub in a target, and reads the mailbox through which the agent answers.

use std::mem::offset_of;
use std::time::Instant;

use nix::errno::Errno;
use utpx_common::injection::{self, ENTRY_SYMBOL, MESSAGE_LEN, Site, state};
use utpx_model::text;

use super::program::Program;
use crate::Settings;
use crate::arch::stub::{FUNCTIONS, Table, code};
use crate::error::{Error, RESTART, Result, failed};
use crate::memory::{Memory, PAGE, bytes_of};
use crate::remote::{Delivered, Remote};
use crate::tracee::Backoff;

/// More than any library has functions.
const MAX_SITES: u32 = 8192;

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
    remote.tracee.set_registers(remote.registers.with_pc(start).with_first_argument(table))?;
    let error = loop {
        let registers = remote.finish_system_call()?;
        if registers.pc() == start + code().1 {
            break registers.arguments()[0] as i32;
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
