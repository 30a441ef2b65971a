//! Finds GPU libraries, and the processes that load them.

pub mod address_space;
mod catalog;
pub mod cgroup;
mod environment;
mod gate;
pub mod gpus;
mod identity;
pub mod kfd;
mod lifecycle;
mod mounts;
mod perf_ring;
pub mod procfs;
pub mod regular_file;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use utpx_common::api::Vendor;

pub use catalog::Catalog;
pub use environment::Environment;
pub use gate::{Gate, Hold};
pub use gpus::Gpu;
pub use identity::Identity;
pub use lifecycle::{Change, Lifecycle, Notice};

use crate::files::Located;

pub const AGENT_FILE_NAME: &str = "libutpx.so";

/// What a file's name says that it is. For a GPU library, [`Catalog`] has the last word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Gpu(Vendor),
    Agent,
}

impl Role {
    /// Judges by a path as the kernel prints it.
    pub fn of(path: &Path) -> Option<Self> {
        let name = address_space::without_deleted(path).file_name()?.as_bytes();
        if name == AGENT_FILE_NAME.as_bytes() {
            return Some(Self::Agent);
        }
        Vendor::of_file_name(name).map(Self::Gpu)
    }
}

/// A GPU library's file.
pub struct Library {
    pub file: Located,
    pub vendor: Vendor,
    /// Where it was found.
    pub path: PathBuf,
}

impl Library {
    pub fn open(path: &Path, vendor: Vendor) -> io::Result<Self> {
        Ok(Self { file: Located::at(path)?, vendor, path: path.to_owned() })
    }
}

/// The GPU libraries that the loader would find for a command started from here.
pub fn installed() -> Vec<Library> {
    let search_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    // Whatever the cache's version, its paths are C strings.
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let cached = cache.split(|&byte| byte == 0).map(|text| Path::new(OsStr::from_bytes(text)));
    let named = |(vendor, soname): (Vendor, &str)| {
        let searched = env::split_paths(&search_path).map(|dir| dir.join(soname));
        let cached = cached.clone().filter(|path| path.is_absolute() && path.ends_with(soname));
        searched
            .chain(cached.map(Path::to_owned))
            .filter_map(|path| Library::open(&path, vendor).ok())
            .collect::<Vec<_>>()
    };
    let sonames = |&vendor: &Vendor| vendor.sonames().iter().map(move |soname| (vendor, *soname));
    Vendor::ALL.iter().flat_map(sonames).flat_map(named).collect()
}
