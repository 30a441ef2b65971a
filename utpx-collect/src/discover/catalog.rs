//! Which of the files that processes open and map are GPU libraries. Each is read once.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use utpx_common::api::Vendor;
use utpx_linux::located::{FileKey, Located};
use utpx_linux::procfs::Region;

use super::{Role, address_space};
use crate::files::Reader;

/// When this many are known, all are forgotten.
const MAX_FILES: usize = 1 << 16;
/// Every new process maps the same few files. One that has not been written to lately is taken to
/// stay as it is for a moment.
const SETTLED: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Catalog {
    files: Files,
    /// The inodes and paths of settled files that are no GPU libraries, and when the set began.
    recent: Option<(Instant, HashSet<(u64, PathBuf)>)>,
}

/// What each file was found to be. Clones share that.
#[derive(Clone, Default)]
pub struct Files(Arc<Mutex<HashMap<FileKey, Option<Vendor>>>>);

impl Files {
    pub fn rules_out(&self, file: &Located) -> bool {
        self.lock().get(&file.key) == Some(&None)
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<FileKey, Option<Vendor>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Catalog {
    pub fn files(&self) -> Files {
        self.files.clone()
    }

    /// A file that cannot be read goes by its name, so that the failure to probe it is reported.
    pub fn of_file(&self, file: &Located, path: &Path, reader: &mut Reader) -> Option<Vendor> {
        if let Some(&known) = self.files.lock().get(&file.key) {
            return known;
        }
        let Ok(vendor) = reader.vendor(file, named(path)) else { return named(path) };
        let mut files = self.files.lock();
        if files.len() == MAX_FILES {
            files.clear();
        }
        files.insert(file.key, vendor);
        vendor
    }

    /// The vendor whose code a process has, or had, in `region`.
    pub fn of_region(&mut self, pid: u32, region: &Region, reader: &mut Reader) -> Option<Vendor> {
        let Region { range, path, inode: inode @ 1.., executable: true, .. } = region else {
            return None;
        };
        let name = (*inode, path.clone());
        if self.recent().contains(&name) {
            return None;
        }
        let Some(file) = address_space::locate(pid, range, path, *inode) else {
            return named(path);
        };
        let vendor = self.of_file(&file, path, reader);
        if vendor.is_none() && is_settled(file.key) {
            self.recent().insert(name);
        }
        vendor
    }

    /// A file with a GPU library's name is not read for this.
    pub fn may_have_gpu_code(&mut self, pid: u32, regions: &[Region], reader: &mut Reader) -> bool {
        regions.iter().any(|region| region.executable && named(&region.path).is_some())
            || regions.iter().any(|region| self.of_region(pid, region, reader).is_some())
    }

    fn recent(&mut self) -> &mut HashSet<(u64, PathBuf)> {
        self.recent.take_if(|(since, _)| since.elapsed() > MOMENT);
        &mut self.recent.get_or_insert_with(|| (Instant::now(), HashSet::new())).1
    }
}

fn named(path: &Path) -> Option<Vendor> {
    match Role::of(path)? {
        Role::Gpu(vendor) => Some(vendor),
        Role::Agent => None,
    }
}

fn is_settled(FileKey { version: (_, modified, _), .. }: FileKey) -> bool {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    modified < now.saturating_sub(SETTLED).as_secs() as i64
}
