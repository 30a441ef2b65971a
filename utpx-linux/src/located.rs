//! An `O_PATH` handle to a regular file. It survives a rename or an unlink, and getting one does
//! not open the file.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{procfs, regular_file, statx};

pub struct Located {
    handle: File,
    pub key: FileKey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileKey {
    /// The device and the inode.
    pub id: (u64, u64),
    /// The size and the modification time, which change when the file is rewritten in place.
    pub version: (u64, i64, i64),
}

impl Located {
    pub fn at(path: &Path) -> io::Result<Self> {
        let handle = regular_file::handle(path)?;
        let it = statx::cached(handle.as_fd())?;
        regular_file::check_mode(it.stx_mode.into())?;
        let id = (libc::makedev(it.stx_dev_major, it.stx_dev_minor), it.stx_ino);
        let version = (it.stx_size, it.stx_mtime.tv_sec, it.stx_mtime.tv_nsec.into());
        Ok(Self { handle, key: FileKey { id, version } })
    }

    pub fn inode(&self) -> u64 {
        self.key.id.1
    }

    /// A path to exactly this file, even if it is deleted or in another mount namespace.
    pub fn path(&self) -> PathBuf {
        procfs::descriptor_path(&self.handle)
    }
}

impl AsFd for Located {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pipe_is_refused_without_waiting_for_a_writer() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("libcuda.so.1");
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert!(Located::at(&path).is_err());
    }
}
