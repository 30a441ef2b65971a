//! The agent's status block: what it has done in this process.

use core::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// The name of the sealed memfd that holds a process's [`Block`].
pub const FILE_NAME: &str = "utpx-status";
pub const MAGIC: u64 = u64::from_le_bytes(*b"utpxstat");
/// Stays as it is when counters are added at the end.
pub const VERSION: u32 = 1;

/// One page, which the agent shares with the tracer. A setting is stored as its `Choice::code`.
#[derive(Debug)]
#[repr(C, align(4096))]
pub struct Block {
    pub magic: u64,
    pub version: u32,
    /// An `Arrival`.
    pub arrival: AtomicU32,
    pub mode: AtomicU32,
    pub addressing: AtomicU32,
    pub fallback: AtomicU32,
    /// `Faults::Auto` until something is mirrored.
    pub back_end: AtomicU32,
    /// 1 unless an injection has loaded the agent and not finished.
    pub active: AtomicU32,
    /// 1 while there are GPU libraries, all with their hooks in.
    pub hooked: AtomicU32,
    /// 1 once the agent has ended the program.
    pub stopped: AtomicU32,
    pub counters: Status,
}

impl Block {
    pub const fn new() -> Self {
        Self {
            magic: MAGIC,
            version: VERSION,
            arrival: AtomicU32::new(0),
            mode: AtomicU32::new(0),
            addressing: AtomicU32::new(0),
            fallback: AtomicU32::new(0),
            back_end: AtomicU32::new(0),
            active: AtomicU32::new(0),
            hooked: AtomicU32::new(0),
            stopped: AtomicU32::new(0),
            counters: Status::new(),
        }
    }
}

impl Default for Block {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

macro_rules! counters {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident,)+ }) => {
        $(#[$doc])*
        #[derive(Debug, Default)]
        #[repr(C)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: Counter,)+
        }

        impl $name {
            pub const fn new() -> Self {
                Self { $($field: Counter(AtomicU64::new(0)),)+ }
            }

            /// Each counter under the name it has in JSON.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
                [$((stringify!($field), self.$field.get())),+].into_iter()
            }
        }
    };
}

counters! {
    /// Totals since the process started.
    Status {
        /// Allocations that were given a mirror, those demoted later included.
        mirrored,
        mirrored_bytes,
        /// Mirrors that became pinned host memory.
        demoted,
        /// Allocations placed in pinned host memory from the start.
        host,
        /// Allocations placed in plain device memory, under `DEVICE`.
        device,
        /// Real managed allocations that were given advice, under `ADVISE` or after an injection.
        advised,
        /// Allocations left to the driver's managed allocator.
        native,
        /// Allocations refused under `UTPX_FALLBACK=fail`.
        refused,
        /// Bytes that the agent copied to the device; the program's own copies are not counted.
        bytes_up,
        /// Bytes that the agent copied to the host.
        bytes_down,
        /// Host accesses that found a block closed or write-protected.
        faults,
        /// Pointers translated in kernel arguments.
        rewritten,
    }
}
