//! The driver's files: `/dev/kfd`, the render nodes and the topology in sysfs.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_int};
use std::fs;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use gpu_sim::amd::topology;
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::process::{die, machine, platform};

const SYSFS: [&[u8]; 2] =
    [b"/sys/devices/virtual/kfd/kfd/topology", b"/sys/class/kfd/kfd/topology"];

/// The inodes of the empty memfds that stand for the open devices.
static DEVICES: [AtomicU64; 64] = [const { AtomicU64::new(0) }; 64];
static OPENED: AtomicUsize = AtomicUsize::new(0);

pub enum Opened {
    Device,
    /// The path of the simulator's copy.
    Sysfs(CString),
}

pub fn find(path: &CStr) -> Option<Opened> {
    static TOPOLOGY: LazyLock<PathBuf> = LazyLock::new(|| {
        topology::directory(&machine().settings, platform())
            .unwrap_or_else(|error| die(format_args!("cannot write the topology: {error}")))
    });
    let path = path.to_bytes();
    if path == b"/dev/kfd" || path.starts_with(b"/dev/dri/renderD") {
        return Some(Opened::Device);
    }
    let rest = SYSFS.iter().find_map(|prefix| path.strip_prefix(*prefix))?;
    CString::new([TOPOLOGY.as_os_str().as_bytes(), rest].concat()).ok().map(Opened::Sysfs)
}

pub fn open_device() -> Result<c_int, Errno> {
    crate::queue::start_scheduler();
    let fd = memfd_create(c"kfd-sim", MFdFlags::MFD_CLOEXEC)?.into_raw_fd();
    let inode = inode_of(fd).ok_or(Errno::EIO)?;
    DEVICES.get(OPENED.fetch_add(1, SeqCst)).ok_or(Errno::EMFILE)?.store(inode, SeqCst);
    Ok(fd)
}

pub fn is_device(fd: c_int) -> bool {
    let is_empty_memfd = |stat: &libc::stat| stat.st_size == 0 && stat.st_nlink == 0;
    let inode = status(fd).filter(is_empty_memfd).map(|stat| stat.st_ino);
    inode.is_some_and(|inode| DEVICES.iter().any(|device| device.load(SeqCst) == inode))
}

/// The addresses at which this process maps `part` of a file.
pub fn mappings_of(fd: c_int, part: Range<u64>) -> Vec<Range<u64>> {
    let inode = inode_of(fd).map(|inode| inode.to_string());
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let maps = fs::read_to_string("/proc/thread-self/maps").unwrap_or_default();
    let overlap = maps.lines().filter_map(|line| {
        let mut fields = line.split(' ');
        let (addresses, offset) = (fields.next()?, fields.nth(1)?);
        let (start, end) =
            addresses.split_once('-').filter(|_| fields.nth(1) == inode.as_deref())?;
        let (start, end, offset) = (hex(start)?, hex(end)?, hex(offset)?);
        let (first, last) = (part.start.max(offset), part.end.min(offset + end - start));
        (first < last).then(|| start + first - offset..start + last - offset)
    });
    overlap.collect()
}

fn inode_of(fd: c_int) -> Option<u64> {
    status(fd).map(|stat| stat.st_ino)
}

fn status(fd: c_int) -> Option<libc::stat> {
    let mut stat = MaybeUninit::uninit();
    // SAFETY: the structure is read only if the call has filled it.
    unsafe { (libc::fstat(fd, stat.as_mut_ptr()) == 0).then(|| stat.assume_init()) }
}
