//! Reads an agent's status block. The process can write anything there, so all of it is checked.

use std::fs::{File, OpenOptions};
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use utpx_common::injection::Arrival;
use utpx_common::settings::{Addressing, Choice, Fallback, Faults, Mode};
use utpx_common::status::{Block as Layout, FILE_NAME, MAGIC, Status, VERSION};

use super::memfd;
use crate::discover::address_space::without_deleted;
use crate::discover::procfs;

const LEN: usize = size_of::<Layout>();
/// More mappings of that name than this are not an agent's.
const MAX_CANDIDATES: usize = 4;

macro_rules! agent_status {
    ($($counter:ident),+) => {
        /// The settings and counters have the names and values that they have in a `--stats-file`.
        /// Recordings store it.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct AgentStatus {
            pub mode: String,
            pub addressing: String,
            pub fallback: String,
            pub back_end: Option<String>,
            pub injected: bool,
            /// Whether the program ran before the agent came.
            pub late: bool,
            /// False while an injection is unfinished.
            pub active: bool,
            /// Whether there are GPU libraries, all with their hooks at work.
            pub hooked: bool,
            /// Whether the agent itself ended the program.
            pub stopped: bool,
            $(pub $counter: u64,)+
        }

        fn counters(page: &[u8; LEN]) -> AgentStatus {
            let at = |offset| word(page, offset_of!(Layout, counters) + offset);
            AgentStatus { $($counter: at(offset_of!(Status, $counter)),)+ ..AgentStatus::default() }
        }
    };
}

// The counters of `Status`; a test checks that none is missing. They are listed again because a
// recording stores them in this order, so a new one goes last.
agent_status!(
    mirrored,
    mirrored_bytes,
    demoted,
    host,
    device,
    advised,
    native,
    refused,
    bytes_up,
    bytes_down,
    faults,
    rewritten
);

/// One descriptor. It can be read after the process has ended.
pub struct Block(File);

impl Block {
    /// Whether a mapping with this path, as the kernel prints it, may be a block. The agent maps a
    /// new block as executable for a moment, so that a tracer hears of it.
    pub fn is_named(path: &Path) -> bool {
        let name = without_deleted(path).as_os_str().as_bytes().strip_prefix(b"/memfd:");
        name == Some(FILE_NAME.as_bytes())
    }

    /// Needs `CAP_SYS_ADMIN` or `CAP_CHECKPOINT_RESTORE`.
    pub fn open(pid: u32) -> Option<Self> {
        let pid = procfs::live_thread(pid);
        let regions = procfs::regions(pid).ok()?;
        let named = regions.iter().filter(|region| Self::is_named(&region.path));
        named.take(MAX_CANDIDATES).find_map(|region| {
            let link = procfs::mapped_file(pid, &region.range);
            let block = Self(memfd::open(&link, OpenOptions::new().read(true))?);
            block.read().map(|_| block)
        })
    }

    /// The file is read and not mapped, so its length cannot cause a fault.
    pub fn read(&self) -> Option<AgentStatus> {
        let mut page = [0; LEN];
        self.0.read_exact_at(&mut page, 0).ok()?;
        decode(&page)
    }
}

fn decode(page: &[u8; LEN]) -> Option<AgentStatus> {
    fn name<C: Choice>(code: u32) -> Option<String> {
        Some(C::from_code(code)?.name().to_owned())
    }
    macro_rules! field {
        ($name:ident) => {
            word(page, offset_of!(Layout, $name)) as u32
        };
    }
    let flag = |value: u32| (value <= 1).then_some(value == 1);
    if word(page, offset_of!(Layout, magic)) != MAGIC || field!(version) != VERSION {
        return None;
    }
    let (arrival, active) = (Arrival::from_code(field!(arrival))?, flag(field!(active))?);
    let back_end = Faults::from_code(field!(back_end))?;
    Some(AgentStatus {
        mode: name::<Mode>(field!(mode))?,
        addressing: name::<Addressing>(field!(addressing))?,
        fallback: name::<Fallback>(field!(fallback))?,
        back_end: (back_end != Faults::Auto).then(|| back_end.name().to_owned()),
        injected: arrival != Arrival::Preloaded,
        late: arrival == Arrival::Late,
        active,
        hooked: flag(field!(hooked))? && active,
        stopped: flag(field!(stopped))?,
        ..counters(page)
    })
}

fn word(page: &[u8; LEN], offset: usize) -> u64 {
    u64::from_le_bytes(*page[offset..].first_chunk().expect("every field lies well inside"))
}

#[cfg(test)]
mod tests {
    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;

    fn block() -> Block {
        let file = File::from(memfd_create(FILE_NAME, MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(LEN as u64).unwrap();
        file.write_all_at(&[&MAGIC.to_le_bytes()[..], &VERSION.to_le_bytes()].concat(), 0).unwrap();
        Block(file)
    }

    #[test]
    fn every_counter_is_read_under_its_name() {
        let block = block();
        for (index, (name, _)) in Status::new().iter().enumerate() {
            let at = offset_of!(Layout, counters) + 8 * index;
            block.0.write_all_at(&[index as u8 + 1], at as u64).unwrap();
            assert_eq!(serde_json::to_value(block.read().unwrap()).unwrap()[name], index + 1);
        }
    }

    #[test]
    fn a_value_out_of_range_or_a_short_file_gives_no_status() {
        for field in (0..=offset_of!(Layout, stopped) as u64).step_by(4) {
            let block = block();
            block.0.write_all_at(&[200], field).unwrap();
            assert_eq!(block.read(), None, "at {field}");
        }
        let block = block();
        block.0.set_len(10).unwrap();
        assert_eq!(block.read(), None);
    }

    #[test]
    fn only_a_memory_file_is_opened() {
        let directory = tempfile::tempdir().unwrap();
        let (pipe, block) = (directory.path().join("pipe"), block());
        nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let opens = |path: &Path| memfd::open(path, OpenOptions::new().read(true)).is_some();
        assert!(!opens(&pipe) && !opens(Path::new("/bin/sh")));
        assert!(opens(&procfs::descriptor_path(&block.0)));
    }
}
