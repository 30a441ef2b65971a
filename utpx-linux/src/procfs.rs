//! What `/proc` says about a process.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// More than the kernel lets a program start with.
const MAX_ENVIRONMENT_BYTES: u64 = 8 << 20;
const MAX_COMMAND_BYTES: u64 = 64 << 10;
/// The inode of the initial pid namespace, which the kernel fixes.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

pub fn path(pid: u32, entry: &str) -> PathBuf {
    format!("/proc/{pid}/{entry}").into()
}

/// Whether `/proc` numbers processes as this one's pid namespace does.
pub fn is_ours() -> bool {
    fs::read_link("/proc/self").is_ok_and(|link| link == Path::new(&std::process::id().to_string()))
}

/// Whether any of its threads is. The main one may end first, and shows as a zombie meanwhile.
pub fn is_running(pid: u32) -> bool {
    status(pid, "State").is_some_and(|state| {
        !state.starts_with(['Z', 'X']) || status(pid, "Threads").is_some_and(|count| count != "1")
    })
}

/// `None` in the initial one, or on a kernel without pid namespaces.
pub fn own_pid_namespace() -> Option<fs::Metadata> {
    fs::metadata("/proc/self/ns/pid").ok().filter(|it| it.ino() != INITIAL_PID_NAMESPACE)
}

/// The letter that `ps` shows.
pub fn state(tid: u32) -> Option<char> {
    status(tid, "State")?.chars().next()
}

pub fn is_alive(tid: u32) -> bool {
    state(tid).is_some_and(|state| !matches!(state, 'Z' | 'X'))
}

/// A field after the name, by its number in proc(5).
pub fn stat(tid: u32, number: usize) -> Option<String> {
    let line = fs::read(path(tid, &format!("task/{tid}/stat"))).ok()?;
    let fields = str::from_utf8(line.rsplit(|byte| *byte == b')').next()?).ok()?;
    fields.split_whitespace().nth(number - 3).map(str::to_owned)
}

pub fn is_stopped(pid: u32) -> bool {
    status(pid, "State").is_some_and(|state| state.starts_with('T'))
}

/// The number under which `/proc` shows the process's memory and files: its pid, unless its first
/// thread has ended.
pub fn live_thread(pid: u32) -> u32 {
    let has_memory = |tid: &u32| fs::read_link(path(*tid, "exe")).is_ok();
    let others = || numbered(&path(pid, "task")).find(has_memory);
    Some(pid).filter(has_memory).or_else(others).unwrap_or(pid)
}

pub fn parent(pid: u32) -> Option<u32> {
    status(pid, "PPid")?.parse().ok()
}

/// The process that has the thread `tid`.
pub fn process_of(tid: u32) -> Option<u32> {
    status(tid, "Tgid")?.parse().ok()
}

pub fn has_seccomp_filter(pid: u32) -> bool {
    status(pid, "Seccomp").is_some_and(|mode| mode != "0")
}

pub fn ignores(pid: u32, signal: nix::sys::signal::Signal) -> bool {
    let mask = status(pid, "SigIgn").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    mask.is_some_and(|mask| mask & (1 << (signal as u32 - 1)) != 0)
}

pub fn name(pid: u32) -> Vec<u8> {
    let mut name = fs::read(path(pid, "comm")).unwrap_or_default();
    name.pop();
    name
}

/// Cut at 64 KiB. Empty when the process is gone.
pub fn command(pid: u32) -> Vec<Vec<u8>> {
    let line = read_start(pid, "cmdline", MAX_COMMAND_BYTES).unwrap_or_default();
    let words = line.strip_suffix(b"\0").unwrap_or(&line).split(|&byte| byte == 0);
    words.filter(|_| !line.is_empty()).map(Vec::from).collect()
}

/// The real one.
pub fn user(pid: u32) -> Option<u32> {
    status(pid, "Uid")?.split_whitespace().next()?.parse().ok()
}

pub fn all_pids() -> Vec<u32> {
    numbered(Path::new("/proc")).collect()
}

/// Its threads, with those that have ended and are not reaped.
pub fn tasks(pid: u32) -> Vec<u32> {
    numbered(&path(pid, "task")).collect()
}

/// The environment that a process started with, as `NAME=VALUE` strings that each end in a zero.
/// What it has set since is not there.
#[derive(Default)]
pub struct Variables(pub Vec<u8>);

impl Variables {
    /// `None` when the process is gone.
    pub fn of(pid: u32) -> Option<Self> {
        let block = read_start(pid, "environ", MAX_ENVIRONMENT_BYTES + 1).ok();
        let block = block.filter(|block| block.len() as u64 <= MAX_ENVIRONMENT_BYTES)?;
        // That of a process which has let go of its memory reads as empty.
        (!block.is_empty() || fs::read_link(path(pid, "exe")).is_ok()).then_some(Self(block))
    }

    /// An empty variable is an unset one.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        let mut entries = self.0.split(|&byte| byte == 0);
        let value = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        value.filter(|value| !value.is_empty())
    }
}

/// A line of a process's `maps`.
#[derive(Debug, PartialEq, Eq)]
pub struct Region {
    pub range: Range<u64>,
    pub executable: bool,
    /// Where in the file the region starts.
    pub offset: u64,
    /// Zero when there is no file.
    pub inode: u64,
    pub path: PathBuf,
}

pub fn without_deleted(path: &Path) -> &Path {
    let bytes = path.as_os_str().as_bytes();
    Path::new(OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)))
}

/// In the order of their addresses.
pub fn regions(pid: u32) -> io::Result<Vec<Region>> {
    Ok(fs::read(path(live_thread(pid), "maps"))?
        .split(|&byte| byte == b'\n')
        .filter_map(region)
        .collect())
}

/// Names the file that is mapped at `range`, for as long as that lasts.
pub fn mapped_file(pid: u32, range: &Range<u64>) -> PathBuf {
    path(pid, &format!("map_files/{:x}-{:x}", range.start, range.end))
}

/// Names the file behind one of the tracer's own descriptors.
pub fn descriptor_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// A line of its `status` file, after the name.
pub fn status(pid: u32, name: &str) -> Option<String> {
    field(&path(pid, "status"), name)
}

/// At most `limit` bytes of a file whose size the process controls.
fn read_start(pid: u32, entry: &str, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path(pid, entry))?.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn field(file: &Path, name: &str) -> Option<String> {
    let lines = fs::read(file).ok()?;
    let lines = String::from_utf8_lossy(&lines);
    let value = lines.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
}

/// The entries of a directory whose names are numbers.
fn numbered(directory: &Path) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn region(line: &[u8]) -> Option<Region> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = |skip| str::from_utf8(fields.nth(skip)?).ok();
    let (range, access, offset, inode) = (text(0)?, text(0)?, text(0)?, text(1)?);
    let (start, end) = range.split_once('-')?;
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    Some(Region {
        range: hex(start)?..hex(end)?,
        executable: access.contains('x'),
        offset: hex(offset)?,
        inode: inode.parse().ok()?,
        path: OsStr::from_bytes(fields.next()?.trim_ascii_start()).into(),
    })
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_deleted_library_under_a_path_with_spaces_is_found() {
        let line = b"7f00-7f80 r-xp 0001 fe:00 42      /my env/libcuda.so.580.1 (deleted)";
        let path = "/my env/libcuda.so.580.1 (deleted)".into();
        let expected =
            Region { range: 0x7f00..0x7f80, executable: true, offset: 1, inode: 42, path };
        assert_eq!(region(line), Some(expected));
    }

    #[test]
    fn an_empty_environment_is_told_from_a_process_that_has_ended() {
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
