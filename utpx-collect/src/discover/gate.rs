//! Holds a process inside `open` when the file may be a GPU library, until it is known to be none
//! or the probes are in it.
//!
//! The hold is a fanotify permission event on the mounts of a namespace that only the traced
//! command uses, so nothing else on the machine ever waits. The process gets no signal and cannot
//! tell. When the gate's descriptor closes, for whatever reason, the kernel lets every open through.
//!
//! A thread of its own answers, and opens no file: the tracer's reading of a library passes the gate
//! too, and would otherwise wait for itself.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::fanotify::{EventFFlags, Fanotify, FanotifyEvent, InitFlags, MarkFlags, MaskFlags};
use utpx_linux::located::Located;
use utpx_linux::mounts::Mount;
use utpx_linux::{mounts, procfs};

use super::catalog::Files;

/// The kernel opens each file for the tracer too, and fails the program's `open` if it cannot. So
/// only filesystems that never refuse root are gated: not NFS, not FUSE.
const LOCAL_FILESYSTEMS: &[&str] = &[
    "btrfs", "erofs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "rootfs", "squashfs",
    "tmpfs", "xfs", "zfs",
];

pub struct Gate {
    held: Receiver<Held>,
    /// Has a byte for each that is held. The gate keeps both ends, so that it never hangs up.
    bell: (PipeReader, Arc<PipeWriter>),
    /// The thread owns the fanotify group, and ends when the pipe closes or anything fails.
    keeper: Option<(PipeWriter, JoinHandle<nix::Result<()>>)>,
}

/// A file with its path, and the `open` of it.
pub type Held = (Located, PathBuf, Hold);

/// An `open` that waits until this is dropped.
pub struct Hold {
    /// Closed before the answer: a file that is open here too cannot be leased by its opener.
    event: FanotifyEvent,
    _answer: Option<Answer>,
}

/// Lets an `open` through when dropped.
///
/// By then a later event may have the same descriptor number. The kernel gives an answer to the
/// oldest event with that number, and all but the newest are closed, so none goes on too early.
struct Answer {
    group: Weak<Fanotify>,
    fd: RawFd,
}

impl Gate {
    /// `pid` must be alone in its mount namespace. `reader` holds the pid of the process that
    /// reads files for the tracer.
    pub fn install(pid: u32, reader: Arc<AtomicU32>, files: Files) -> io::Result<Self> {
        let flags = InitFlags::FAN_CLASS_CONTENT
            | InitFlags::FAN_CLOEXEC
            | InitFlags::FAN_NONBLOCK
            | InitFlags::FAN_UNLIMITED_QUEUE;
        let group = Fanotify::init(flags, EventFFlags::O_RDONLY | EventFFlags::O_CLOEXEC)?;
        for point in local_mounts(&fs::read(procfs::path(pid, "mountinfo"))?) {
            let mut path = procfs::path(pid, "root").into_os_string();
            path.push(point);
            let flags = MarkFlags::FAN_MARK_ADD | MarkFlags::FAN_MARK_MOUNT;
            // A library on a mount that takes no mark is still noticed, and reported as late.
            let _ = group.mark(flags, MaskFlags::FAN_OPEN_PERM, AT_FDCWD, Some(path.as_os_str()));
        }
        let (hold, held) = mpsc::channel();
        let (stopped, stop) = io::pipe()?;
        let bell = io::pipe().map(|(reader, writer)| (reader, Arc::new(writer)))?;
        let hold = (hold, bell.1.clone());
        let keeper = thread::Builder::new()
            .spawn(move || keep(Arc::new(group), &stopped, &hold, &reader, &files))?;
        Ok(Self { held, bell, keeper: Some((stop, keeper)) })
    }

    pub fn next_held(&self) -> Option<Held> {
        self.held.try_recv().ok().inspect(|_| _ = (&self.bell.0).read_exact(&mut [0]))
    }
}

/// It can be read while an `open` is held.
impl AsFd for Gate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.0.as_fd()
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        if let Some((stop, keeper)) = self.keeper.take() {
            drop(stop);
            // A gate that failed has opened, and what then came late has been reported as such.
            let _ = keeper.join();
        }
    }
}

impl Hold {
    /// The process that waits.
    pub fn pid(&self) -> u32 {
        self.event.pid() as u32
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        if let Some(group) = self.group.upgrade() {
            // A `fanotify_response`, which nix builds only from an open descriptor.
            let response = [self.fd.to_ne_bytes(), libc::FAN_ALLOW.to_ne_bytes()];
            // This fails only if the process was killed while it waited.
            let _ = nix::unistd::write(&group, response.as_flattened());
        }
    }
}

/// Lets every open through at once, but for another process's of what may be a GPU library.
fn keep(
    group: Arc<Fanotify>,
    stopped: &PipeReader,
    (held, bell): &(Sender<Held>, Arc<PipeWriter>),
    reader: &AtomicU32,
    files: &Files,
) -> nix::Result<()> {
    loop {
        let mut fds = [group.as_fd(), stopped.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let events = match poll(&mut fds, PollTimeout::NONE) {
            Ok(_) if fds[1].any() != Some(false) => return Ok(()),
            ready => ready.and_then(|_| group.read_events()),
        };
        let events = match events {
            Err(Errno::EAGAIN | Errno::EINTR) => continue,
            events => events?,
        };
        for event in events {
            let answer = |fd| Answer { group: Arc::downgrade(&group), fd };
            let hold = Hold { _answer: event.fd().map(|fd| answer(fd.as_raw_fd())), event };
            let is_ours = [std::process::id(), reader.load(Ordering::SeqCst)].contains(&hold.pid());
            if !is_ours
                && let Some((file, path)) = candidate(&hold.event, files)
                && bell.as_ref().write_all(&[0]).is_ok()
            {
                // With nobody to receive it, the hold is dropped.
                let _ = held.send((file, path, hold));
            }
        }
    }
}

/// The file, if it is an ELF program or library that is not known to be something else.
fn candidate(event: &FanotifyEvent, files: &Files) -> Option<(Located, PathBuf)> {
    let mut head = [0; 18];
    nix::sys::uio::pread(event.fd()?, &mut head, 0).ok()?;
    let [0x7f, b'E', b'L', b'F', .., 2 | 3, 0] = head else { return None };
    let link = procfs::descriptor_path(event.fd()?);
    let file = Located::at(&link).ok().filter(|file| !files.rules_out(file))?;
    Some((file, fs::read_link(&link).ok()?))
}

/// The mount points whose topmost filesystem is local.
fn local_mounts(mountinfo: &[u8]) -> Vec<OsString> {
    let is_local = |mount: &Mount| LOCAL_FILESYSTEMS.iter().any(|local| mount.kind == *local);
    let mounts = mounts::parse(mountinfo).map(|mount| (mount.point.clone(), is_local(&mount)));
    let topmost: BTreeMap<_, _> = mounts.collect();
    topmost.into_iter().filter_map(|(point, local)| local.then_some(point.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_local_mounts_that_are_not_covered_are_gated() {
        let mountinfo = br"1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
2 1 0:5 / /proc rw - proc proc rw
3 1 8:2 / /home rw - xfs /dev/sda2 rw
4 3 0:9 / /home rw master:2 - nfs4 server:/home rw
5 1 0:7 / /my\040env rw - tmpfs none rw
";
        assert_eq!(local_mounts(mountinfo), ["/", "/my env"]);
    }
}
