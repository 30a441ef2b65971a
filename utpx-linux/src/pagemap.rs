//! Translates this process's addresses to physical pages.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use procfs::process::{MemoryPageFlags, PageInfo};

pub struct PageMap(File);

impl PageMap {
    /// It shows page frame numbers only if the caller has `CAP_SYS_ADMIN` at this moment.
    pub fn open() -> io::Result<Self> {
        File::open("/proc/self/pagemap").map(Self)
    }

    /// The page frame number of `byte`, which this faults in.
    pub fn frame_of(&self, byte: &u8) -> Option<u64> {
        std::hint::black_box(*byte);
        let page = std::ptr::from_ref(byte).addr() as u64 / procfs::page_size();
        let mut entry = [0; 8];
        self.0.read_exact_at(&mut entry, page * 8).ok()?;
        let PageInfo::MemoryPage(flags) = PageInfo::parse_info(u64::from_ne_bytes(entry)) else {
            return None;
        };
        let frame = flags.get_page_frame_number().0;
        (flags.contains(MemoryPageFlags::PRESENT) && frame != 0).then_some(frame)
    }
}
