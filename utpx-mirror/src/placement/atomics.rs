//! Detects segments that the host and the GPU may both update with atomics.
//!
//! Where the device lacks native host atomics, an atomic over PCIe is a read and a write, between
//! which the CPU's are lost. A mirror loses none, since the two sides take turns. So a segment that
//! may have such atomics is never demoted just for speed.
//!
//! The CPU's atomic may be the instruction that faults. But it takes no fault on a block that a plain
//! access has just opened, so it is also enough that the host writes while kernels keep changing a block.

use super::Contention;
use crate::addr::Span;
use crate::spans::SpanSet;

/// What has been seen of a segment since one thread began to wait there for another's kernels.
#[derive(Default)]
pub struct Writers {
    host_is_atomic: bool,
    host_writes: bool,
    /// The blocks that a download has found changed. The first time, that may be from long before.
    changed: SpanSet,
    device_writes: bool,
    sample: Option<Span>,
}

impl Writers {
    /// Returns whether the segment still seems free of atomics from both sides.
    pub fn observe(&mut self, fault: Contention, is_atomic: impl FnOnce() -> bool) -> bool {
        // Decoding the instruction and comparing the block each cost about as much as the fault, so
        // a thread that only reads is spared both.
        if fault.writes && !self.may_be_atomic() {
            self.host_writes = true;
            self.host_is_atomic = is_atomic();
        }
        let compares = fault.stalled && self.host_writes && !self.may_be_atomic();
        self.sample = compares.then_some(fault.block);
        !self.may_be_atomic()
    }

    pub fn take_sample(&mut self) -> Option<Span> {
        self.sample.take()
    }

    pub fn note_changed(&mut self, block: Span) {
        self.device_writes |= self.changed.overlaps(block);
        self.changed.insert(block);
    }

    pub fn may_be_atomic(&self) -> bool {
        self.host_is_atomic || (self.host_writes && self.device_writes)
    }
}
