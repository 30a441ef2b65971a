//! The few pages that the host reads after every wait: a residual, a count, a flag.
//!
//! A fault on them costs more than the kernel often does. So before a wait, copies of them are queued
//! behind the program's work, into a buffer of the device's own, and after it they are opened. That
//! is valid only if nothing came between: any change to the records voids it, and so does new work.
//!
//! An open page tells nothing of its use. A habit is therefore served for a number of waits, and must
//! then prove itself by faulting again, which doubles the number.

use super::state::{BLOCK, State};
use super::{Access, Device, Error, HostPages};
use crate::addr::{DeviceAddr, Span};

const MAX_HABITS: usize = 4;
/// The most that `Device::peek` is asked for.
pub const MAX_READBACK: u64 = MAX_HABITS as u64 * BLOCK;
const MAX_CREDIT: u32 = 256;
/// A habit that has not been served and has not faulted for this many waits is dropped.
const PATIENCE: u32 = 4;
/// All are dropped after this many waits in a row that could serve none: each pays to find out.
pub const MAX_MISSED_WAITS: u32 = 64;

#[derive(Clone, Copy)]
pub struct Habit {
    /// Whole pages, within one block.
    span: Span,
    access: Access,
    /// The waits that it was last granted, and how many of those are left.
    granted: u32,
    credit: u32,
    idle_waits: u32,
}

/// The habits whose pages are being copied.
pub struct Peek(Vec<Habit>);

/// Names a `Peek` by the number of changes that the records had had.
#[derive(Clone, Copy)]
pub struct ReadbackId(u64);

impl<D: Device, P: HostPages> State<D, P> {
    /// The host has faulted on `page`, of `block`.
    pub fn note_use(&mut self, page: Span, block: Span, access: Access) {
        let Some(habit) = self.habits.iter_mut().find(|habit| block.covers(habit.span)) else {
            if self.habits.len() < MAX_HABITS {
                self.habits.push(Habit {
                    span: page,
                    access,
                    granted: 0,
                    credit: 0,
                    idle_waits: 0,
                });
            }
            return;
        };
        let Span { start, end } = habit.span;
        habit.span = Span { start: start.min(page.start), end: end.max(page.end) };
        if habit.idle_waits > 0 {
            let granted = (2 * habit.granted).clamp(1, MAX_CREDIT);
            *habit = Habit { access, granted, credit: granted, idle_waits: 0, ..*habit };
        } else if access == Access::Write {
            habit.access = access;
        }
    }

    /// `span` is freed. A later allocation there has other blocks, and two habits must never overlap.
    pub fn drop_habits(&mut self, span: Span) {
        self.habits.retain(|habit| habit.span.clip(span).is_empty());
    }

    /// The program is about to wait, but not in a way that copies can be queued behind.
    pub fn miss_wait(&mut self) {
        self.missed_waits += 1;
        if self.missed_waits == MAX_MISSED_WAITS {
            self.missed_waits = 0;
            self.habits.clear();
        }
    }

    /// The program is about to wait for all admitted work.
    pub fn before_wait(&mut self) -> Option<ReadbackId> {
        self.missed_waits = 0;
        let mut due = Vec::new();
        let mut sources: Vec<(DeviceAddr, u64)> = Vec::new();
        for index in 0..self.habits.len() {
            let Habit { span, credit, .. } = self.habits[index];
            // No work has come since the host last had it.
            if self.open.overlaps(span) {
                continue;
            }
            let is_due = credit > 0 && self.mirror_around(span).is_some();
            let source = self.device_address(span.start).filter(|_| is_due);
            let habit = &mut self.habits[index];
            match source {
                Some(source) => {
                    habit.credit -= 1;
                    due.push(*habit);
                    sources.push((source, span.len()));
                }
                None => habit.idle_waits += 1,
            }
        }
        self.habits.retain(|habit| habit.idle_waits <= PATIENCE);
        let queued =
            !due.is_empty() && self.loans.is_empty() && self.device.queue_readback(&sources);
        self.peek = queued.then_some(Peek(due));
        queued.then_some(ReadbackId(self.changes))
    }

    /// The wait has ended, and all that was queued before it is over. This is the next change after
    /// the one that made `ticket`, or else the copies are void.
    pub fn after_wait(&mut self, readback: ReadbackId) -> Result<(), Error> {
        let Some(Peek(due)) = self.peek.take_if(|_| self.changes == readback.0 + 1) else {
            return Ok(());
        };
        let mut offset = 0;
        for Habit { span, access, .. } in due {
            self.device.copy_readback(self.pages.alias(span.start), offset, span.len());
            offset += span.len();
            self.status.bytes_down.add(span.len());
            self.check_download(&[span]);
            self.open_fetched(span, access)?;
        }
        Ok(())
    }
}
