//! A process's copies. Managed memory counts as device memory, and pinned memory as host memory.

use serde::Serialize;

/// A copy of this size or less takes about as long as an empty one.
pub const TINY_BYTES: u64 = 4 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct ByDirection<T> {
    pub host_to_device: T,
    pub device_to_host: T,
    pub device_to_device: T,
    pub host_to_host: T,
    pub unknown: T,
}

pub type CopiedBytes = ByDirection<u64>;

impl<T: Copy> ByDirection<T> {
    pub fn rows(&self) -> [(&'static str, T); 5] {
        [
            ("host to device", self.host_to_device),
            ("device to host", self.device_to_host),
            ("device to device", self.device_to_device),
            ("host to host", self.host_to_host),
            ("unknown direction", self.unknown),
        ]
    }
}

/// The totals of a set of copies. The time is the host's, in their calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Traffic {
    pub copies: u64,
    pub bytes: u64,
    pub seconds: f64,
}

impl Traffic {
    pub fn add(&mut self, other: Traffic) {
        self.copies += other.copies;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.seconds += other.seconds;
    }
}

/// Copy statistics from the events, which may have been dropped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct CopyStats {
    #[serde(flatten)]
    pub directions: ByDirection<Traffic>,
    pub tiny: Traffic,
    /// Copies between the device and host memory that is not pinned. If allocations were missed,
    /// only the asynchronous copies that blocked, which shows that their memory was pageable.
    pub pageable: Traffic,
}
