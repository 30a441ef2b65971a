//! What a blocked thread has asked `execve` for.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use utpx_linux::{procfs, regular_file};

use super::blocked::BlockedExec;
use crate::agent::is_agent;
use crate::memory::Memory;
use crate::tracee::Backoff;

/// The kernel's own limits are below these, with the usual 8 MiB of stack.
pub const MAX_STRINGS: usize = 1 << 18;
const MAX_BYTES: usize = 4 << 20;
pub const MAX_STRING: usize = 128 << 10;
/// Of a `#!` line.
const LINE_LEN: usize = 256;

/// A program that is about to start. The process may change the strings until it does.
pub struct PendingExec {
    pub pid: u32,
    /// The watched file.
    pub executable: File,
    /// For a script: the interpreter, its option if any, the script's path and then its arguments.
    pub arguments: Vec<OsString>,
    /// `NAME=value` entries.
    pub environment: Vec<OsString>,
}

impl PendingExec {
    pub(super) fn read(blocked: &BlockedExec) -> Option<Self> {
        let (executable, tid) = (blocked.file()?, blocked.tid);
        let memory = Memory::open(tid).ok()?;
        let (directory, [path, arguments, environment]) = match system_call(tid)?[..] {
            [libc::SYS_execve, path, arguments, environment, ..] => {
                (libc::AT_FDCWD, [path, arguments, environment])
            }
            [libc::SYS_execveat, directory, path, arguments, environment, ..] => {
                (directory as i32, [path, arguments, environment])
            }
            _ => return None,
        };
        let path = memory.string(path.cast_unsigned(), libc::PATH_MAX as usize)?;
        let mut arguments = strings(&memory, arguments.cast_unsigned())?;
        let environment = strings(&memory, environment.cast_unsigned())?;
        let script = open(tid, directory, &path).filter(|named| !is_same_file(named, &executable));
        if let Some(mut words) = script.as_ref().and_then(interpreter) {
            words.push(OsString::from_vec(path));
            arguments.splice(..arguments.len().min(1), words);
        }
        Some(Self { pid: procfs::process_of(tid)?, executable, arguments, environment })
    }

    /// As `getenv` will give it.
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.environment.iter().find_map(|entry| {
            let value = entry.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"=")?;
            Some(OsStr::from_bytes(value))
        })
    }

    pub fn preloads_agent(&self) -> bool {
        let preloads = self.variable("LD_PRELOAD").unwrap_or_default().as_bytes();
        let mut preloads = preloads.split(|byte| b": ".contains(byte)).map(OsStr::from_bytes);
        preloads.any(|path| is_agent(path.as_ref()))
    }
}

/// Its number and its arguments. The event is sent just before the thread goes to sleep.
fn system_call(tid: u32) -> Option<Vec<i64>> {
    let (start, mut backoff) = (Instant::now(), Backoff::new());
    while start.elapsed() < Duration::from_secs(1) {
        let line = fs::read_to_string(procfs::path(tid, "syscall")).ok()?;
        let number = |text: &str| match text.strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16).ok().map(u64::cast_signed),
            None => text.parse().ok(),
        };
        match line.split_whitespace().map(number).collect() {
            Some(numbers) => return Some(numbers),
            None => backoff.pause(),
        }
    }
    None
}

fn strings(memory: &Memory, array: u64) -> Option<Vec<OsString>> {
    let pointers = if array == 0 { Vec::new() } else { memory.pointers(array, MAX_STRINGS)? };
    let mut room = MAX_BYTES;
    let read = |at| {
        let string = memory.string(at, MAX_STRING)?;
        room = room.checked_sub(string.len())?;
        Some(OsString::from_vec(string))
    };
    pointers.into_iter().map(read).collect()
}

/// The regular file that the thread means by this path.
pub fn open(tid: u32, directory: i32, path: &[u8]) -> Option<File> {
    let (base, resolve) = match (path.first(), directory) {
        (Some(b'/'), _) => ("root".to_owned(), ResolveFlag::RESOLVE_IN_ROOT),
        (_, libc::AT_FDCWD) => ("cwd".to_owned(), ResolveFlag::RESOLVE_NO_MAGICLINKS),
        _ => (format!("fd/{directory}"), ResolveFlag::RESOLVE_NO_MAGICLINKS),
    };
    let (base, flags) = (procfs::path(tid, &base), OFlag::O_PATH | OFlag::O_CLOEXEC);
    let mut found = nix::fcntl::open(&base, flags, nix::sys::stat::Mode::empty()).ok()?;
    if !path.is_empty() {
        found = openat2(&found, path, OpenHow::new().flags(flags).resolve(resolve)).ok()?;
    }
    regular_file::open(&procfs::descriptor_path(&found)).ok()
}

pub fn is_same_file(a: &File, b: &File) -> bool {
    let identity = |file: &File| file.metadata().ok().map(|it| (it.dev(), it.ino()));
    identity(a) == identity(b)
}

/// The one or two words of a `#!` line.
pub fn interpreter(script: &File) -> Option<Vec<OsString>> {
    let mut start = [0; LINE_LEN];
    script.read_at(&mut start, 0).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|byte| matches!(byte, b'\n' | 0)).next()?;
    let words = line.trim_ascii().splitn(2, |byte| matches!(byte, b' ' | b'\t'));
    Some(words.map(|word| OsStr::from_bytes(word.trim_ascii()).to_owned()).collect())
}
