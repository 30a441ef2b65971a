//! The agent's status block: what it has done in this process.

use core::sync::atomic::{AtomicU64, Ordering};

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
        /// Real managed allocations that were given advice, under `ADVISE`.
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
