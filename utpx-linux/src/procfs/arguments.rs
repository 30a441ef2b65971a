//! The command line and the environment of a process, which can put any bytes in them.

use std::fs::{self, File};
use std::io::{self, Read};

use super::path;

/// More than the kernel lets a program start with.
const MAX_ENVIRONMENT_BYTES: u64 = 8 << 20;
const MAX_COMMAND_BYTES: u64 = 64 << 10;

/// The arguments, truncated at 64 KiB in all. Empty when the process is gone.
pub fn command(pid: u32) -> Vec<Vec<u8>> {
    let line = read_start(pid, "cmdline", MAX_COMMAND_BYTES).unwrap_or_default();
    let words = line.strip_suffix(b"\0").unwrap_or(&line).split(|&byte| byte == 0);
    words.filter(|_| !line.is_empty()).map(Vec::from).collect()
}

/// The environment that a process started with, as `NAME=VALUE` strings that each end in a NUL.
/// It does not reflect a later `setenv`.
#[derive(Default)]
pub struct Variables(pub Vec<u8>);

impl Variables {
    /// `None` when the process is gone.
    pub fn of(pid: u32) -> Option<Self> {
        let block = read_start(pid, "environ", MAX_ENVIRONMENT_BYTES + 1).ok();
        let block = block.filter(|block| block.len() as u64 <= MAX_ENVIRONMENT_BYTES)?;
        // The file also reads as empty once an exiting process has released its memory.
        (!block.is_empty() || fs::read_link(path(pid, "exe")).is_ok()).then_some(Self(block))
    }

    /// An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        let mut entries = self.0.split(|&byte| byte == 0);
        let value = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        value.filter(|value| !value.is_empty())
    }
}

fn read_start(pid: u32, entry: &str, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path(pid, entry))?.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;
    use crate::procfs::is_running;

    #[test]
    fn an_empty_environment_is_distinguished_from_an_exited_process() {
        let mut cat = Command::new("/bin/cat").env_clear().stdin(Stdio::piped()).spawn().unwrap();
        assert!(Variables::of(cat.id()).unwrap().0.is_empty());
        drop(cat.stdin.take());
        while is_running(cat.id()) {
            std::thread::yield_now();
        }
        assert!(Variables::of(cat.id()).is_none());
        cat.wait().unwrap();
    }
}
