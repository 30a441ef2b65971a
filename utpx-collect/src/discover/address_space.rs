//! Which files a process has mapped where. It outlasts the process, whose last events may be read
//! after its end.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use utpx_linux::located::Located;
use utpx_linux::procfs::{self, Region, without_deleted};
use utpx_model::text::Raw;

use crate::files::Rule;

/// The kernel's own default limit.
const MAX_REGIONS: usize = 1 << 16;

pub struct MappedFile {
    inode: u64,
    path: PathBuf,
    located: OnceCell<Option<Located>>,
    /// By offset.
    pub rules: RefCell<HashMap<u64, Rule>>,
}

struct Part {
    end: u64,
    offset: u64,
    file: Rc<MappedFile>,
}

/// A place in a mapped file.
pub struct Spot<'a> {
    pub file: &'a MappedFile,
    pub offset: u64,
    region: std::ops::Range<u64>,
}

/// A clone costs nothing until either changes.
#[derive(Clone, Default)]
pub struct AddressSpace(Rc<BTreeMap<u64, Rc<Part>>>);

impl AddressSpace {
    /// Returns whether it took the place of something else.
    pub fn insert(&mut self, Region { range, offset, inode, path, .. }: &Region) -> bool {
        let path = without_deleted(path);
        let is_it = |part: &&Rc<Part>| part.file.inode == *inode && part.file.path == path;
        let file = self.0.range(..range.end).rev().take(8).map(|(_, part)| part).find(is_it);
        let file = file.map(|part| part.file.clone()).unwrap_or_else(|| {
            let (located, rules) = Default::default();
            Rc::new(MappedFile { inode: *inode, path: path.to_owned(), located, rules })
        });
        let parts = Rc::make_mut(&mut self.0);
        let mut replaced = false;
        while let Some((&start, part)) = parts.range(..range.end).next_back()
            && part.end > range.start
        {
            replaced |= !Rc::ptr_eq(&part.file, &file);
            parts.remove(&start);
        }
        if *inode != 0 && parts.len() < MAX_REGIONS {
            parts.insert(range.start, Rc::new(Part { end: range.end, offset: *offset, file }));
        }
        replaced
    }

    pub fn find(&self, address: u64) -> Option<Spot<'_>> {
        let (&start, part) =
            self.0.range(..=address).next_back().filter(|(_, it)| address < it.end)?;
        let offset = part.offset.checked_add(address - start)?;
        Some(Spot { file: &part.file, offset, region: start..part.end })
    }
}

impl<'a> Spot<'a> {
    pub fn file_name(&self) -> Raw {
        Raw::new(self.file.path.file_name().unwrap_or_default().as_bytes())
    }

    pub fn locate(&self, pid: u32) -> Option<&'a Located> {
        let MappedFile { inode, path, located, .. } = self.file;
        located.get_or_init(|| locate(pid, &self.region, path, *inode)).as_ref()
    }
}

/// The file that a process has, or had, mapped at `range`.
pub fn locate(pid: u32, range: &std::ops::Range<u64>, path: &Path, inode: u64) -> Option<Located> {
    // The first outlasts the file's name, the second the mapping's bounds, the third the process.
    let (pid, path) = (procfs::live_thread(pid), without_deleted(path));
    let mut in_its_root = procfs::path(pid, "root").into_os_string();
    in_its_root.push(path);
    let paths = [procfs::mapped_file(pid, range), in_its_root.into(), path.to_owned()];
    // An overlay mount may show the two of them different inode numbers.
    let has_its_name = std::fs::read_link(&paths[0]).is_ok_and(|it| without_deleted(&it) == path);
    let mut files =
        paths.iter().enumerate().filter_map(|(rank, it)| Some((rank, Located::at(it).ok()?)));
    files.find(|(rank, file)| file.inode() == inode || (*rank == 0 && has_its_name)).map(|it| it.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(start: u64, end: u64, inode: u64, path: &str) -> Region {
        Region { range: start..end, executable: true, offset: 0x1000, inode, path: path.into() }
    }

    #[test]
    fn a_mapping_replaces_those_that_it_overlaps_and_a_fork_keeps_its_own() {
        let mut space = AddressSpace::default();
        assert!(!space.insert(&region(100, 200, 1, "/a/one.so")));
        assert!(!space.insert(&region(100, 200, 1, "/a/one.so (deleted)")));
        let child = space.clone();
        assert!(space.insert(&region(150, 300, 2, "/two.so")));
        let at = |space: &AddressSpace, address| {
            space.find(address).map(|spot| format!("{}+{:x}", spot.file_name(), spot.offset))
        };
        assert_eq!(
            [120, 160, 300].map(|it| at(&space, it)),
            [None, Some("two.so+100a".into()), None]
        );
        assert_eq!(at(&child, 160).unwrap(), "one.so+103c");
    }
}
