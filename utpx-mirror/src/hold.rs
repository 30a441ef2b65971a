//! Ranges that stay open on the host while other code uses them past the page tables, or from
//! another process. GPU work that needs such a range demotes it rather than close it.

use super::demote::Reason;
use super::state::{Place, State};
use super::{Access, Device, Error, HostPages};
use crate::addr::{HostAddr, Span};

/// Names one hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HoldId(u64);

/// Says whether the use of a range is over. It runs with the records locked.
pub type Finished = Box<dyn Fn() -> bool + Send + Sync>;

pub struct Held {
    span: Span,
    /// For a hold that no call ends.
    is_finished: Option<Finished>,
    /// Whether the program itself asked for it, and so will hold the range whenever it must.
    pub is_explicit: bool,
}

impl Held {
    pub fn is_explicit_at(&self, addr: HostAddr) -> bool {
        self.is_explicit && self.span.contains(addr)
    }
}

impl<D: Device, P: HostPages> State<D, P> {
    /// Holds `len` bytes, or as many as the allocation has, or with `None` all of it.
    pub fn hold(
        &mut self,
        start: HostAddr,
        len: Option<u64>,
        access: Access,
    ) -> Result<Option<HoldId>, Error> {
        self.drop_finished_holds();
        let Some(allocation) = self.allocation_at(start).filter(|it| it.place != Place::Demoted)
        else {
            return Ok(None);
        };
        let blocks = |len| allocation.blocks(Span::at(start, len).clip(allocation.span));
        let span = len.map_or(allocation.pages(), blocks);
        if allocation.place == Place::Unexposed {
            // So that none is missing should the segment be watched.
            self.pages.populate(span)?;
        } else {
            self.open_for(span, access)?;
        }
        self.split(span)?;
        self.next_id += 1;
        self.holds
            .insert(HoldId(self.next_id), Held { span, is_finished: None, is_explicit: false });
        Ok(Some(HoldId(self.next_id)))
    }

    /// Opens pages of one mirrored allocation, as faults would.
    pub fn open_for(&mut self, span: Span, access: Access) -> Result<(), Error> {
        let access = if self.pages.can_write_protect() { access } else { Access::Write };
        self.open.gaps(span).into_iter().try_for_each(|closed| self.fetch(closed, access))?;
        if access == Access::Write {
            self.dirty.gaps(span).into_iter().try_for_each(|shared| self.make_writable(shared))?;
        }
        Ok(())
    }

    pub fn release_when(&mut self, hold: HoldId, is_finished: Finished) {
        self.holds.entry(hold).and_modify(|held| held.is_finished = Some(is_finished));
    }

    pub fn drop_finished_holds(&mut self) {
        self.holds.retain(|_, held| held.is_finished.as_ref().is_none_or(|finished| !finished()));
    }

    /// `span` is freed or demoted.
    pub fn drop_holds(&mut self, span: Span) {
        self.holds.retain(|_, held| !span.covers(held.span));
    }

    pub fn is_held(&self, span: Span) -> bool {
        self.holds.values().any(|held| !held.span.clip(span).is_empty())
    }

    /// Demotes the allocations of those runs that are held, and returns what is left of the runs.
    pub fn demote_held(&mut self, mut runs: Vec<Span>) -> Result<Vec<Span>, Error> {
        if !self.holds.is_empty() {
            for run in &runs {
                if self.is_held(*run) {
                    self.demote_at(run.start, Reason::Held)?;
                }
            }
            runs.retain(|run| self.open.overlaps(*run));
        }
        Ok(runs)
    }
}
