//! System calls made by a target's thread, and the delivery of the agent's file through them.

use std::fs::OpenOptions;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use utpx_common::injection::Arrival;
use utpx_linux::{memfd, procfs};
use utpx_model::AGENT_FILE_NAME;

use crate::Settings;
use crate::agent::Agent;
use crate::arch::Registers;
use crate::error::{RESTART, Result, failed};
use crate::memory::Memory;
use crate::tracee::{Stop, Tracee};

pub const SCRATCH_LEN: u64 = 512;
/// Above what programs expect `open` to give them, and within a new descriptor table.
const HIGH_DESCRIPTOR: u64 = 60;

pub struct Remote<'a> {
    pub tracee: &'a Tracee,
    pub memory: &'a Memory,
    /// At a `syscall; ret`, with a return address on the stack that takes the thread back to its
    /// own work.
    pub registers: Registers,
    /// [`SCRATCH_LEN`] unused bytes.
    pub scratch: u64,
    pub deadline: Instant,
}

/// The agent's copy, open in the target.
pub struct Delivered {
    pub descriptor: u64,
    pub inode: u64,
    pub path: String,
}

impl Remote<'_> {
    /// The outer error is the injector's, and the inner one the call's.
    pub fn call(&self, number: i64, arguments: &[u64]) -> Result<nix::Result<u64>> {
        let mut all = [0; 6];
        all[..arguments.len()].copy_from_slice(arguments);
        self.tracee.set_registers(self.registers.with_system_call(number, all))?;
        Ok(match self.finish_system_call()?.result() {
            errno @ -4095..0 => Err(Errno::from_raw(-errno as i32)),
            result => Ok(result.cast_unsigned()),
        })
    }

    pub fn require(&self, name: &str, number: i64, arguments: &[u64]) -> Result<u64> {
        self.call(number, arguments)?
            .map_err(|errno| failed!("{name} fails in the process: {}; {RESTART}", errno.desc()))
    }

    /// Runs the thread to the end of its next system call.
    pub fn finish_system_call(&self) -> Result<Registers> {
        let (mut stop, mut left) = (Stop::Interrupt, 2);
        while left > 0 {
            self.tracee.resume_to_system_call(stop)?;
            stop = self.tracee.next_stop(self.deadline)?;
            left -= u8::from(stop == Stop::SystemCall);
        }
        self.tracee.registers()
    }

    /// The address of a copy of `text`, until the next one is made.
    pub fn string(&self, text: &[u8]) -> Result<u64> {
        let text = &text[..text.len().min(SCRATCH_LEN as usize - 1)];
        self.memory.write(self.scratch, &[text, b"\0"].concat()).map(|()| self.scratch)
    }

    /// Whether the target can read the file that it knows by this path.
    pub fn can_read(&self, path: &[u8]) -> Result<bool> {
        Ok(self.call(libc::SYS_access, &[self.string(path)?, libc::R_OK as u64])?.is_ok())
    }

    /// The target makes a memfd and the injector fills it, so no mount or permission is in
    /// the way.
    pub fn deliver(&self, agent: &Agent, how: Arrival, settings: &Settings) -> Result<Delivered> {
        // With a slash in the name, the mapping's file name is the agent's.
        let name = self.string(format!("utpx/{AGENT_FILE_NAME}").as_bytes())?;
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        let mut descriptor =
            self.require("memfd_create", libc::SYS_memfd_create, &[name, flags.into()])?;
        let duplicate = [descriptor, libc::F_DUPFD_CLOEXEC as u64, HIGH_DESCRIPTOR];
        if let Ok(high) = self.call(libc::SYS_fcntl, &duplicate)? {
            self.close(descriptor);
            descriptor = high;
        }
        self.fill(descriptor, agent, how, settings).inspect_err(|_| self.close(descriptor))
    }

    fn fill(&self, fd: u64, agent: &Agent, how: Arrival, settings: &Settings) -> Result<Delivered> {
        // The loader remembers the path, and must not take a later file's for it.
        let path = format!("/proc/thread-self/fd/../fd/{fd}");
        if !self.can_read(path.as_bytes())? {
            return Err(failed!("it has no /proc to load the agent through; mount one for it"));
        }
        let link = procfs::path(self.tracee.tid, &format!("fd/{fd}"));
        let file = memfd::open(&link, OpenOptions::new().write(true));
        let found = file.and_then(|file| Some((file.metadata().ok()?, file)));
        let (metadata, file) = found.filter(|(it, _)| it.len() == 0).ok_or_else(|| {
            failed!("cannot open the agent's file in the process; use sudo, and inject again")
        })?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_WRITE;
        (agent.copy_to(&file, how, fd as i32, settings))
            .and_then(|()| Ok(fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?))
            .map_err(|error| failed!("cannot copy the agent: {error}; free some memory"))?;
        Ok(Delivered { descriptor: fd, inode: metadata.ino(), path })
    }

    /// A descriptor that stays open does no harm.
    pub fn close(&self, descriptor: u64) {
        let _ = self.call(libc::SYS_close, &[descriptor]);
    }
}
