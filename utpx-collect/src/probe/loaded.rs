//! What processes have in memory at a library's sites.
//!
//! Another tool may have written a jump over a probe's instruction. Some kernels then set no probe
//! there, and say nothing. Others set it, and run the file's instruction followed by the rest of the
//! jump, which crashes the process.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use utpx_linux::procfs;
use utpx_linux::procfs::Region;

use crate::discover::{Library, address_space};
use crate::files::{Instruction, Reader, Site};

const INT3: u8 = 0xcc;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Probed,
    AsInFile,
    Changed,
}

/// One process's mappings of one library's code.
pub struct Loaded {
    pub pid: u32,
    memory: File,
    /// The addresses of each, and its offset in the file.
    regions: Vec<(Range<u64>, u64)>,
}

impl Loaded {
    pub fn new(pid: u32, regions: &[Region]) -> Option<Self> {
        let regions = regions.iter().map(|it| (it.range.clone(), it.offset)).collect();
        let memory = File::open(procfs::path(procfs::live_thread(pid), "mem")).ok()?;
        Some(Self { pid, memory, regions })
    }

    /// `None` unless the process has the library now.
    pub fn find(pid: u32, library: &Library, reader: &mut Reader) -> Option<Self> {
        let mut regions = procfs::regions(pid).ok()?;
        // An overlay mount shows a file under another number, and two filesystems can share one.
        regions.retain(|Region { range, executable, inode, path, .. }| {
            *executable
                && (*inode == library.file.inode() || path.file_name() == library.path.file_name())
                && address_space::locate(pid, range, path, *inode)
                    .is_some_and(|file| reader.is_same(&file, &library.file))
        });
        if regions.is_empty() { None } else { Self::new(pid, &regions) }
    }

    pub fn is_changed(&self, site: &Site) -> bool {
        site.instructions().flat_map(|it| self.states(it)).any(|it| it == State::Changed)
    }

    /// Whether the site's instruction is as in the file, with no probe on it.
    pub fn lacks_probe(&self, site: &Site) -> bool {
        self.states(site.entry).any(|it| it == State::AsInFile)
    }

    /// Whether UCX, with its hooks at `address`, will fail to patch the site's function. It needs
    /// its long jump from there, and in drivers up to 535 the probe lies within that.
    pub fn hinders_ucx(&self, site: &Site, address: u64) -> bool {
        site.spare.is_some_and(|spare| spare.offset > site.entry.offset)
            && self.regions.iter().any(|(range, _)| range.start.abs_diff(address) > 1 << 31)
            && self.states(site.entry).any(|it| it == State::Probed)
    }

    /// One for each mapping of the instruction that can be read.
    fn states(&self, instruction: Instruction) -> impl Iterator<Item = State> {
        self.regions.iter().filter_map(move |(range, offset)| {
            let address = range.start.checked_add(instruction.offset.checked_sub(*offset)?)?;
            let mut loaded = instruction.code;
            let loaded = loaded.get_mut(..instruction.len).filter(|_| range.contains(&address))?;
            self.memory.read_exact_at(loaded, address).ok()?;
            let mut pairs = loaded.iter().zip(instruction.code);
            Some(match pairs.all(|(&loaded, file)| loaded == file || loaded == INT3) {
                true if loaded.starts_with(&[INT3]) => State::Probed,
                true => State::AsInFile,
                false => State::Changed,
            })
        })
    }
}
