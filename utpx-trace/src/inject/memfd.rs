//! Opens a target's memfd, in whose place the target may have put anything.

use std::fs::{self, File, OpenOptions};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::discover::procfs::descriptor_path;

/// Asks nothing of the file's own filesystem, which might never answer, until that is known to be
/// the kernel's one for memfds.
pub fn open(link: &Path, options: &OpenOptions) -> Option<File> {
    let handle = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(link).ok()?;
    let own = memfd_create(c"utpx-sample", MFdFlags::MFD_CLOEXEC).ok()?;
    (mount_of(&handle)? == mount_of(&own)?).then(|| options.open(descriptor_path(&handle)).ok())?
}

fn mount_of(fd: impl AsFd) -> Option<String> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", fd.as_fd().as_raw_fd())).ok()?;
    info.lines().find(|line| line.starts_with("mnt_id:")).map(str::to_owned)
}
