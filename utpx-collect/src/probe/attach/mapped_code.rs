//! Compares a process's memory at a library's probe sites with the library's file.
//!
//! Another tool may have written a jump over a probe's instruction. Some kernels then silently set
//! no probe there. Others set it, and run the file's instruction followed by the rest of the jump,
//! which crashes the process.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use utpx_common::arch::{BREAKPOINT, JUMP_RANGE};
use utpx_linux::procfs::{self, Region};

use crate::discover::{Library, address_space};
use crate::files::{Instruction, Reader, Site};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Probed,
    AsInFile,
    Patched,
}

/// One process's mappings of one library's code.
pub struct MappedCode {
    pid: u32,
    memory: File,
    /// Each mapping's addresses, and its offset in the file.
    regions: Vec<(Range<u64>, u64)>,
}

impl MappedCode {
    pub fn new(pid: u32, regions: &[Region]) -> Option<Self> {
        let regions = regions.iter().map(|it| (it.range.clone(), it.offset)).collect();
        let memory = File::open(procfs::path(procfs::live_thread(pid), "mem")).ok()?;
        Some(Self { pid, memory, regions })
    }

    /// `None` unless the process has the library mapped.
    pub fn find(pid: u32, library: &Library, reader: &mut Reader) -> Option<Self> {
        let mut regions = procfs::regions(pid).ok()?;
        // An overlay mount shows a file under another inode number, and two filesystems can use the
        // same one.
        regions.retain(|Region { range, executable, inode, path, .. }| {
            *executable
                && (*inode == library.file.inode() || path.file_name() == library.path.file_name())
                && address_space::locate(pid, range, path, *inode)
                    .is_some_and(|file| reader.is_same(&file, &library.file))
        });
        if regions.is_empty() { None } else { Self::new(pid, &regions) }
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Whether another tool has overwritten any of the site's instructions.
    pub fn is_patched(&self, site: &Site) -> bool {
        site.instructions().flat_map(|it| self.states(it)).any(|it| it == State::Patched)
    }

    /// Whether the site's instruction is as in the file, with no probe on it.
    pub fn lacks_probe(&self, site: &Site) -> bool {
        self.states(site.entry).any(|it| it == State::AsInFile)
    }

    /// Whether UCX, with its hooks at `address`, will fail to patch the site's function. At that
    /// distance it needs its 12-byte jump, which in drivers up to 535 covers the probe.
    pub fn blocks_ucx(&self, site: &Site, address: u64) -> bool {
        site.spare.is_some_and(|spare| spare.offset > site.entry.offset)
            && self.regions.iter().any(|(range, _)| range.start.abs_diff(address) > JUMP_RANGE)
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
            Some(match pairs.all(|(&loaded, file)| loaded == file || loaded == BREAKPOINT) {
                true if loaded.starts_with(&[BREAKPOINT]) => State::Probed,
                true => State::AsInFile,
                false => State::Patched,
            })
        })
    }
}
