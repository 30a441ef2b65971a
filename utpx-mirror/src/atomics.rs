//! Atomics from the host and the GPU at once.
//!
//! Where the device lacks native host atomics, its atomics on host memory are a read and a write,
//! between which the host's are lost. A mirror loses none, since the two sides take turns. So a
//! segment that may have such atomics is never demoted just for speed.
//!
//! The host's atomic may be the instruction that faults. But it takes no fault on a block that a plain
//! access has just opened, so it is also enough that the host writes while kernels keep changing a block.

use super::spans::SpanSet;
use super::state::State;
use super::{Access, Device, Error, Fault, HostPages};
use crate::addr::Span;

/// What has been seen of a segment since one thread began to wait there for another's kernels.
#[derive(Default)]
pub struct Writers {
    host_is_atomic: bool,
    host_writes: bool,
    /// The blocks that a download has found changed. The first time, that may be from long before.
    changed: SpanSet,
    device_writes: bool,
    /// The block whose next download is to be compared with what the host had.
    sample: Option<Span>,
}

impl Writers {
    fn may_be_atomic(&self) -> bool {
        self.host_is_atomic || (self.host_writes && self.device_writes)
    }
}

impl<D: Device, P: HostPages> State<D, P> {
    /// Whether a fault on a page that another thread's work has closed may count towards a
    /// demotion. It is not served yet, and has `stalled` if the GPU is busy.
    pub fn may_demote_for(&mut self, fault: Fault, stalled: bool) -> bool {
        let page = fault.addr.page();
        let Some(allocation) = self.mirror_around(page) else { return false };
        if self.device.has_host_atomics() {
            return true;
        }
        let key = self.segment_of(&allocation).span.start;
        if !stalled && !self.writers.contains_key(&key) {
            return false;
        }
        let writers = self.writers.entry(key).or_default();
        // Without write protection, a read opens the page for writing too.
        let writes = fault.access == Access::Write || !self.pages.can_write_protect();
        // Each look costs about as much as the fault, so a thread that only reads is spared both.
        if writes && !writers.may_be_atomic() {
            writers.host_writes = true;
            writers.host_is_atomic = self.pages.is_atomic(fault) == Some(true);
        }
        let compares = stalled && writers.host_writes && !writers.may_be_atomic();
        writers.sample = compares.then(|| allocation.blocks(page));
        !writers.may_be_atomic()
    }

    /// Downloads `span`, and notes whether kernels have changed the block that is being sampled.
    pub fn download_and_compare(&mut self, span: Span) -> Result<(), Error> {
        let key = self.segment_at(span.start).map_or(span.start, |segment| segment.span.start);
        let sample = self.writers.get_mut(&key).and_then(|writers| writers.sample.take());
        let before = sample.filter(|block| span.covers(*block)).map(|it| (it, self.words(it)));
        self.download(&[span])?;
        if let Some((block, _)) = before.filter(|(block, words)| *words != self.words(*block))
            && let Some(writers) = self.writers.get_mut(&key)
        {
            writers.device_writes |= writers.changed.overlaps(block);
            writers.changed.insert(block);
        }
        Ok(())
    }
}
