//! Tracks the process's asynchronous I/O queues, and whether the agent sees each one's requests.
//!
//! A request can pin pages, and its DMA then takes no fault. The wrappers in `interpose` see most
//! requests, but not those made by an inline system call. So before dirty pages are uploaded, the
//! process is searched for a queue that no wrapper has recorded. Creating a queue maps memory, so
//! the search is repeated only when the process's size has changed, or after `MAX_AGE`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::arena::move_to_high_number;

const DESCRIPTORS: &str = "/proc/thread-self/fd";
const MAX_AGE: Duration = Duration::from_secs(1);

struct Queues {
    /// The inodes of the io_uring instances whose requests the wrappers see.
    tracked_rings: BTreeSet<u64>,
    /// Those that also take requests which the wrappers do not see.
    untracked_rings: BTreeSet<u64>,
    /// Linux AIO contexts, which are the addresses of their mappings.
    tracked_contexts: BTreeSet<u64>,
    /// Whether the program holds its I/O buffers itself, with `utpx_hold`.
    is_trusted: bool,
    /// `/proc/self/statm`.
    sizes: Option<File>,
    last: Option<Search>,
}

#[derive(Clone, Copy)]
struct Search {
    size: Option<u64>,
    at: Instant,
    found: bool,
}

static QUEUES: Mutex<Queues> = Mutex::new(Queues {
    tracked_rings: BTreeSet::new(),
    untracked_rings: BTreeSet::new(),
    tracked_contexts: BTreeSet::new(),
    is_trusted: false,
    sizes: None,
    last: None,
});

fn queues() -> MutexGuard<'static, Queues> {
    QUEUES.lock().expect("a panic ends the process")
}

fn change(change: impl FnOnce(&mut Queues)) {
    let mut queues = queues();
    change(&mut queues);
    queues.last = None;
}

/// `is_seen` says whether the wrappers will see all of the ring's requests.
pub fn note_ring(fd: RawFd, is_seen: bool) {
    let inode = inode(&PathBuf::from(format!("{DESCRIPTORS}/{fd}")));
    change(|it| {
        if is_seen { &mut it.tracked_rings } else { &mut it.untracked_rings }.extend(inode)
    });
}

pub fn note_context(context: u64) {
    change(|queues| _ = queues.tracked_contexts.insert(context));
}

/// The program uses `utpx_hold`, the documented way to protect its own I/O buffers.
pub fn trust_program() {
    if !queues().is_trusted {
        change(|queues| queues.is_trusted = true);
    }
}

/// Whether there is a queue whose requests the agent does not see.
pub fn any_is_untracked() -> bool {
    let mut queues = queues();
    if queues.is_trusted {
        return false;
    }
    let size = queues.process_size();
    let is_fresh =
        |last: &Search| size.is_some() && last.size == size && last.at.elapsed() < MAX_AGE;
    // A search fails while the process has no free descriptor, and is then retried on the next
    // call.
    if !queues.last.as_ref().is_some_and(is_fresh)
        && let Some(has_ring) = queues.has_untracked_ring()
    {
        let found = has_ring || queues.has_untracked_context();
        queues.last = Some(Search { size, at: Instant::now(), found });
    }
    queues.last.is_some_and(|last| last.found)
}

impl Queues {
    /// In pages. `None` once the main thread has exited, or the program has closed the file.
    fn process_size(&mut self) -> Option<u64> {
        if self.sizes.is_none() {
            let file = OwnedFd::from(File::open("/proc/self/statm").ok()?);
            self.sizes = Some(move_to_high_number(file).into());
        }
        let mut text = [0; 24];
        self.sizes.as_ref()?.read_at(&mut text, 0).ok()?;
        let first = text.split(|byte| *byte == b' ').next()?;
        str::from_utf8(first).ok()?.parse().ok().filter(|size| *size > 0)
    }

    fn has_untracked_ring(&self) -> Option<bool> {
        let is_ring = |path: &PathBuf| {
            fs::read_link(path)
                .is_ok_and(|it| it.as_os_str().as_bytes() == b"anon_inode:[io_uring]")
        };
        let paths = fs::read_dir(DESCRIPTORS).ok()?.flatten().map(|it| it.path());
        let mut rings = paths.filter(is_ring).filter_map(|path| inode(&path));
        Some(rings.any(|ring| {
            !self.tracked_rings.contains(&ring) || self.untracked_rings.contains(&ring)
        }))
    }

    fn has_untracked_context(&self) -> bool {
        // The list of mappings can be long, and on most machines no process has a context.
        if !fs::read("/proc/sys/fs/aio-nr").is_ok_and(|count| count != b"0\n") {
            return false;
        }
        let maps = fs::read("/proc/thread-self/maps").unwrap_or_default();
        (String::from_utf8_lossy(&maps).lines())
            .filter(|line| line.ends_with(" /[aio] (deleted)"))
            .filter_map(|line| u64::from_str_radix(line.split_once('-')?.0, 16).ok())
            .any(|context| !self.tracked_contexts.contains(&context))
    }
}

fn inode(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|status| status.ino())
}
