//! Finds cgroups in the unified (v2) hierarchy.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::mounts::Mount;
use crate::{mounts, procfs};

/// The most cgroups that a search by id visits.
const MAX_SEARCHED: usize = 20_000;

#[derive(Clone, Debug)]
pub struct Cgroup {
    pub id: u64,
    /// As `/proc/PID/cgroup` shows it.
    pub path: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum FindError {
    #[error("--cgroup needs cgroup v2, which is not mounted")]
    NotMounted,
    #[error(
        "{given:?} is no cgroup; give a directory under {}, or what follows `0::` in /proc/PID/cgroup",
        mount_point.display()
    )]
    NotFound { given: PathBuf, mount_point: PathBuf },
}

impl Cgroup {
    /// `given` is a directory of the mounted hierarchy, or a path from its root.
    pub fn find(given: &Path) -> Result<Self, FindError> {
        let mounts = hierarchies();
        let first = mounts.first().ok_or(FindError::NotMounted)?;
        let relative = given.strip_prefix(&first.root).or_else(|_| given.strip_prefix("/"));
        let from_root = first.point.join(relative.unwrap_or(given));
        let inside = |directory: &Path| {
            let directory = directory.canonicalize().ok()?;
            let meta = directory
                .join("cgroup.controllers")
                .exists()
                .then(|| fs::metadata(&directory))?
                .ok()?;
            let within =
                |mount: &Mount| Some(mount.root.join(directory.strip_prefix(&mount.point).ok()?));
            Some(Self { id: meta.ino(), path: mounts.iter().find_map(within)? })
        };
        // An empty path would be the root, and so the whole machine.
        let found = inside(given).or_else(|| inside(&from_root));
        found.filter(|_| !given.as_os_str().is_empty()).ok_or_else(|| FindError::NotFound {
            given: given.to_owned(),
            mount_point: first.point.clone(),
        })
    }

    /// Whether the process is in this cgroup or a descendant. `None` if the process is gone.
    pub fn holds(&self, pid: u32) -> Option<bool> {
        let listing = fs::read(procfs::path(pid, "cgroup")).ok()?;
        Some(Path::new(std::ffi::OsStr::from_bytes(unified(&listing)?)).starts_with(&self.path))
    }
}

/// The path in the unified hierarchy, from the text of `/proc/PID/cgroup`.
pub fn unified(listing: &[u8]) -> Option<&[u8]> {
    listing.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"0::"))
}

/// The path of the cgroup with this id, for a process that exited before `/proc` could be read.
pub fn path_of(id: u64) -> Option<PathBuf> {
    let Mount { root, point, .. } = hierarchies().into_iter().next()?;
    let mut directories = vec![(fs::metadata(&point).ok()?.ino(), point.clone())];
    for _ in 0..MAX_SEARCHED {
        let (inode, directory) = directories.pop()?;
        if inode == id {
            return Some(
                root.components()
                    .chain(directory.strip_prefix(&point).ok()?.components())
                    .collect(),
            );
        }
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        directories.extend(below.map(|entry| (entry.ino(), entry.path())));
    }
    None
}

fn hierarchies() -> Vec<Mount> {
    let listing = fs::read("/proc/self/mountinfo").unwrap_or_default();
    mounts::parse(&listing).filter(|mount| mount.kind == "cgroup2").collect()
}
