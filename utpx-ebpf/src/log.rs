//! The probes' diagnostics, sent through aya-log.
//!
//! The log level is a read-only global that the tracer sets before loading, so the verifier removes
//! every message above it as dead code. Each message is a subprogram, which keeps its stack and its
//! registers out of the probe's own frame. None is on the path of a call that is recorded in full.
//!
//! A message that ends in `#N` names a function by its index, which the tracer replaces by its name.

use aya_log_ebpf::macro_support::{Level, level_enabled};

use crate::maps::CONFIG;
use crate::sys;

/// Defines a function for each message. Its first two values are the caller's pid and thread id.
macro_rules! messages {
    ($($level:ident $name:ident($($value:ident: $type:ty),*) $text:tt;)+) => {$(
        #[inline(always)]
        pub fn $name($($value: $type),*) {
            #[cold]
            #[inline(never)]
            fn emit($($value: $type),*) {
                let (pid, thread) = ids();
                aya_log_ebpf::log!((), Level::$level, $text, pid, thread $(, $value)*);
            }
            if level_enabled(Level::$level) {
                emit($($value),*);
            }
        }
    )+};
}

messages! {
    Warn processes_full() "pid {} tid {}: the PROCESSES map is full; a call is not recorded";
    Warn counts_full(symbol: u32) "pid {} tid {}: the COUNTS map is full; not counting #{}";
    Warn kernels_full(handle: u64) "pid {} tid {}: the KERNELS map is full; not counting 0x{:x}";
    Warn pending_full() "pid {} tid {}: the PENDING map is full; a call gets no return probe";
    Warn event_dropped(bytes: u32)
        "pid {} tid {}: the ring buffer is full; dropped an event of {} bytes";
    Warn unreadable_operands(symbol: u32)
        "pid {} tid {}: cannot read the memory behind an argument of #{}";
    Warn batch_truncated(symbol: u32) "pid {} tid {}: too many copies to record in one call of #{}";
    Info stack_omitted(symbol: u32)
        "pid {} tid {}: the ring buffer is filling up; sent less of the stack of #{}";
    Info unreadable_name(address: u64) "pid {} tid {}: cannot read a kernel's name at 0x{:x}";
    Debug foreign_caller() "pid {} tid {} (initial namespace): a call from another pid namespace";
    Debug return_without_entry(symbol: u32) "pid {} tid {}: no entry on record for a return from #{}";
    Debug return_at_other_depth(symbol: u32)
        "pid {} tid {}: the pending call is another; ignored a return from #{}";
}

/// In the tracer's pid namespace if they are known there, and otherwise in the initial one.
#[inline(always)]
fn ids() -> (u32, u32) {
    CONFIG.get(0).and_then(sys::ids).unwrap_or_else(sys::initial_ids)
}
