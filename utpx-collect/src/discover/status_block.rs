//! The page of counters that an agent shares with tracers.

use std::path::Path;

use utpx_common::status::FILE_NAME;
use utpx_linux::memfd::{self, MappedMemfd};
use utpx_model::recorded::AgentStatus;

/// It holds one descriptor, and can be read after the process has exited.
pub struct StatusBlock(MappedMemfd);

impl StatusBlock {
    /// Whether a mapping with this path may be a block. The agent maps a new block as executable
    /// for a moment, so that perf reports the mapping.
    pub fn is_named(path: &Path) -> bool {
        memfd::is_named(path, FILE_NAME)
    }

    pub fn open(pid: u32) -> Option<Self> {
        MappedMemfd::find(pid, FILE_NAME).map(Self).find(|block| block.read().is_some())
    }

    pub fn read(&self) -> Option<AgentStatus> {
        AgentStatus::decode(&self.0.read()?)
    }
}
