//! Speculative readback of the few pages that the host reads after every wait: a residual, a count,
//! a flag.
//!
//! A fault on them costs more than the kernel often does. So before a wait, copies of them are
//! enqueued behind the program's work, into a bounce buffer, and after the wait they are opened. That
//! is valid only if nothing came between: any change to the mirror's state, or new work, cancels it.
//!
//! An open page gives no sign of being used. A prediction is therefore served for a number of waits,
//! and must then be confirmed by another fault, which doubles the number.

use crate::addr::{BLOCK, Span};
use crate::backend::Access;

const MAX_PREDICTIONS: usize = 4;
/// The most that `Device::queue_readback` is asked for.
pub const MAX_READBACK: u64 = MAX_PREDICTIONS as u64 * BLOCK;
const MAX_CREDIT: u32 = 256;
/// A prediction that has been neither served nor confirmed for this many waits is dropped.
const MAX_IDLE_WAITS: u32 = 4;
/// All are dropped after this many waits in a row that could serve none: each pays to find out.
pub const MAX_MISSED_WAITS: u32 = 64;

#[derive(Clone, Copy)]
struct Prediction {
    /// Whole pages, within one block.
    span: Span,
    access: Access,
    /// The waits that it was last granted, and how many of those are left.
    granted: u32,
    credit: u32,
    idle_waits: u32,
}

/// Names a readback by the number of changes that the mirror's state had had.
#[derive(Clone, Copy)]
pub struct ReadbackId(u64);

#[derive(Default)]
pub struct Readback {
    predictions: Vec<Prediction>,
    /// The waits in a row that could serve no prediction.
    missed_waits: u32,
    /// The pages that are being copied, and what each span is to be opened for.
    in_flight: Option<Vec<(Span, Access)>>,
    changes: u64,
}

impl Readback {
    pub fn has_predictions(&self) -> bool {
        !self.predictions.is_empty()
    }

    #[inline]
    pub fn is_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }

    /// The mirror's state has been locked for writing.
    pub fn note_change(&mut self) {
        self.changes += 1;
    }

    /// The host has faulted on `page`, of `block`.
    pub fn note_fault(&mut self, page: Span, block: Span, access: Access) {
        let Some(known) = self.predictions.iter_mut().find(|it| block.covers(it.span)) else {
            if self.predictions.len() < MAX_PREDICTIONS {
                let new = Prediction { span: page, access, granted: 0, credit: 0, idle_waits: 0 };
                self.predictions.push(new);
            }
            return;
        };
        let Span { start, end } = known.span;
        known.span = Span { start: start.min(page.start), end: end.max(page.end) };
        if known.idle_waits > 0 {
            let granted = (2 * known.granted).clamp(1, MAX_CREDIT);
            *known = Prediction { access, granted, credit: granted, idle_waits: 0, ..*known };
        } else if access == Access::Write {
            known.access = access;
        }
    }

    /// `span` is freed. A later allocation there has other blocks, and two predictions must never
    /// overlap.
    pub fn forget(&mut self, span: Span) {
        self.predictions.retain(|prediction| !prediction.span.overlaps(span));
    }

    /// The program is about to wait, but not in a way that copies can be enqueued behind.
    pub fn miss_wait(&mut self) {
        self.missed_waits += 1;
        if self.missed_waits == MAX_MISSED_WAITS {
            self.missed_waits = 0;
            self.predictions.clear();
        }
    }

    /// The pages to copy for a wait on all admitted work. An earlier readback is cancelled.
    pub fn select(
        &mut self,
        is_open: impl Fn(Span) -> bool,
        is_mirrored: impl Fn(Span) -> bool,
    ) -> Vec<(Span, Access)> {
        self.missed_waits = 0;
        self.cancel();
        let mut due = Vec::new();
        // If it is open, no work has come since the host last had it.
        for prediction in self.predictions.iter_mut().filter(|it| !is_open(it.span)) {
            if prediction.credit > 0 && is_mirrored(prediction.span) {
                prediction.credit -= 1;
                due.push((prediction.span, prediction.access));
            } else {
                prediction.idle_waits += 1;
            }
        }
        self.predictions.retain(|prediction| prediction.idle_waits <= MAX_IDLE_WAITS);
        due
    }

    /// The copies of these pages have been enqueued.
    pub fn start(&mut self, spans: Vec<(Span, Access)>) -> ReadbackId {
        self.in_flight = Some(spans);
        ReadbackId(self.changes)
    }

    /// The pages that were copied, if this is the first change since `start`; or else none.
    pub fn finish(&mut self, id: ReadbackId) -> Vec<(Span, Access)> {
        self.in_flight.take_if(|_| self.changes == id.0 + 1).unwrap_or_default()
    }

    pub fn cancel(&mut self) {
        self.in_flight = None;
    }
}
