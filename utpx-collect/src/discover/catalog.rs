//! Classifies the files that processes open and map as GPU libraries or not. Each is parsed once.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use utpx_common::api::Vendor;
use utpx_linux::located::{FileKey, Located};
use utpx_linux::procfs::Region;

use super::{Role, address_space};
use crate::files::Reader;

/// When this many files are cached, the cache is cleared.
const MAX_FILES: usize = 1 << 16;
/// Every new process maps the same few files. One that has not been modified for `STABLE_AGE` is
/// assumed not to change for `RECENT_LIFETIME`, which saves looking it up.
const STABLE_AGE: Duration = Duration::from_secs(60);
const RECENT_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Catalog {
    cache: VendorCache,
    /// The inodes and paths of stable files that are not GPU libraries, and when the set was made.
    recent: Option<(Instant, HashSet<(u64, PathBuf)>)>,
}

/// Each parsed file's vendor, or `None` if it is not a GPU library. Clones share the cache. Its
/// lock is a leaf.
#[derive(Clone, Default)]
pub struct VendorCache(Arc<Mutex<HashMap<FileKey, Option<Vendor>>>>);

impl VendorCache {
    pub fn rules_out(&self, file: &Located) -> bool {
        self.lock().get(&file.key) == Some(&None)
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<FileKey, Option<Vendor>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Catalog {
    pub(crate) fn cache(&self) -> VendorCache {
        self.cache.clone()
    }

    /// An unreadable file is classified by its name, so that the failure to probe it is reported.
    pub fn of_file(&self, file: &Located, path: &Path, reader: &mut Reader) -> Option<Vendor> {
        if let Some(&known) = self.cache.lock().get(&file.key) {
            return known;
        }
        let Ok(vendor) = reader.vendor(file, vendor_by_name(path)) else {
            return vendor_by_name(path);
        };
        let mut cache = self.cache.lock();
        if cache.len() == MAX_FILES {
            cache.clear();
        }
        cache.insert(file.key, vendor);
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
            return vendor_by_name(path);
        };
        let vendor = self.of_file(&file, path, reader);
        if vendor.is_none() && is_stable(file.key) {
            self.recent().insert(name);
        }
        vendor
    }

    /// A file with a GPU library's name counts without being parsed.
    pub fn may_have_gpu_code(&mut self, pid: u32, regions: &[Region], reader: &mut Reader) -> bool {
        regions.iter().any(|region| region.executable && vendor_by_name(&region.path).is_some())
            || regions.iter().any(|region| self.of_region(pid, region, reader).is_some())
    }

    fn recent(&mut self) -> &mut HashSet<(u64, PathBuf)> {
        self.recent.take_if(|(since, _)| since.elapsed() > RECENT_LIFETIME);
        &mut self.recent.get_or_insert_with(|| (Instant::now(), HashSet::new())).1
    }
}

fn vendor_by_name(path: &Path) -> Option<Vendor> {
    match Role::of(path)? {
        Role::Gpu(vendor) => Some(vendor),
        Role::Agent => None,
    }
}

fn is_stable(FileKey { version: (_, modified, _), .. }: FileKey) -> bool {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    modified < now.saturating_sub(STABLE_AGE).as_secs() as i64
}
