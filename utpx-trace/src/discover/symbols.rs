//! Names an address in a process, from the symbol tables of the file that is mapped there.
//!
//! The handle of a registered HIP kernel is the address of a word that has the kernel's name.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::procfs::{self, Region};
use super::regular_file;
use super::symbol_table::SymbolTable;

/// The most files that are read for one process.
const MAX_FILES: usize = 64;

#[derive(Default)]
pub struct Symbols {
    regions: Vec<Region>,
    surveyed: u64,
    /// By inode and path. `None` for a file that could not be read.
    tables: HashMap<(u64, PathBuf), Option<SymbolTable>>,
}

impl Symbols {
    /// Notes what the process has mapped. If it has ended, the last survey stands.
    pub fn survey(&mut self, pid: u32) {
        if let Some(regions) = procfs::regions(pid).ok().filter(|regions| !regions.is_empty()) {
            self.regions = regions;
        }
    }

    /// The name of the word at `address`. Calls with the same `now` share one survey.
    pub fn name_at(&mut self, pid: u32, address: u64, now: u64) -> Option<Vec<u8>> {
        if self.surveyed != now {
            self.surveyed = now;
            self.survey(pid);
        }
        let region = self.regions.get(self.regions.partition_point(|it| it.range.end <= address));
        let region =
            region.filter(|region| region.inode != 0 && region.range.contains(&address))?;
        let key = (region.inode, region.path.clone());
        if self.tables.len() == MAX_FILES && !self.tables.contains_key(&key) {
            return None;
        }
        let table = self.tables.entry(key).or_insert_with(|| table(pid, region)).as_ref()?;
        table.name_at(region.offset.checked_add(address - region.range.start)?)
    }
}

fn table(pid: u32, region: &Region) -> Option<SymbolTable> {
    // The first outlasts the file's name, and the second the process.
    let paths = [&procfs::mapped_file(pid, &region.range), &region.path];
    let mut files = paths.into_iter().filter_map(|path| regular_file::open(path).ok());
    SymbolTable::read(files.find(|file| file.metadata().is_ok_and(|it| it.ino() == region.inode))?)
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    static HANDLE_OF_A_KERNEL: u64 = 7;

    #[test]
    fn only_the_start_of_a_named_word_in_a_file_has_a_name() {
        let mut symbols = Symbols::default();
        let mut name = |address| symbols.name_at(std::process::id(), address, 1);
        let address = black_box(&raw const HANDLE_OF_A_KERNEL) as u64;
        assert!(String::from_utf8(name(address).unwrap()).unwrap().contains("HANDLE_OF_A_KERNEL"));
        let on_heap = Box::new(0u64);
        for address in [address + 1, &raw const *on_heap as u64, 0, u64::MAX] {
            assert_eq!(name(address), None, "{address:#x}");
        }
    }
}
