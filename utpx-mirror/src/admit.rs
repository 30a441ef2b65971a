//! Getting memory ready for GPU work. The cost follows the pages that the host has opened since
//! the last work, not the number or size of allocations.

use utpx_common::settings::Addressing;

use super::demote::Reason;
use super::reach::Walk;
use super::state::{Allocation, Backing, Place, State};
use super::{Access, Device, Error, GRANULE, HostPages};
use crate::Event;
use crate::addr::{HostAddr, Span};

#[derive(Clone, Copy, Debug)]
pub enum Work<'a> {
    /// May use every allocation that the GPU was ever given. Under `rewrite`, it is now given
    /// those that these words point into; under `same`, it can reach them all.
    Kernel(&'a [HostAddr]),
    /// Uses these bytes and no others.
    Transfer(&'a [Operand]),
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub start: HostAddr,
    /// `None` stands for any part of the allocation.
    pub len: Option<u64>,
    pub access: Access,
}

impl<D: Device, P: HostPages> State<D, P> {
    pub fn is_ready(&self, work: Work<'_>) -> Result<bool, Error> {
        // The usual launch under `rewrite`, with one look-up for each pointer and nothing to walk.
        if let Work::Kernel(pointers) = work
            && self.addressing == Addressing::Rewrite
            && pointers.iter().all(|pointer| self.device_address(*pointer).is_some())
        {
            return Ok(self.open.is_empty() && self.is_settled());
        }
        Ok(self.is_on_device(work)?
            && self.is_settled()
            && self.finds_nothing(self.walk_from(work)))
    }

    /// Whether a kernel is ready whatever its arguments.
    pub fn admits_any_kernel(&self) -> bool {
        self.addressing == Addressing::Same
            && self.open.is_empty()
            && self.unexposed.is_empty()
            && self.is_settled()
    }

    fn is_settled(&self) -> bool {
        self.loans.is_empty() && self.revealed.is_empty() && self.peek.is_none()
    }

    pub fn prepare(&mut self, work: Work<'_>) -> Result<(), Error> {
        self.peek = None;
        self.ahead.clear();
        self.write_back()?;
        self.drop_finished_holds();
        self.demote_for_unseen_io(work)?;
        self.put_on_device(work)?;
        self.limit_runs()?;
        self.demote_reached(self.walk_from(work))
    }

    /// Pinning a page for input makes it Host, so only work that uploads or exposes has to ask.
    fn demote_for_unseen_io(&mut self, work: Work<'_>) -> Result<(), Error> {
        let exposes = match work {
            Work::Kernel(pointers) => self.unexposed_for(pointers).next().is_some(),
            Work::Transfer(_) => !self.unexposed.is_empty(),
        };
        if (exposes || !self.dirty.is_empty()) && self.pages.has_untracked_io() {
            self.demote_within(self.pages.arena(), Reason::UnseenIo)?;
        }
        Ok(())
    }

    fn run_count(&self) -> usize {
        self.open.run_count() + self.dirty.run_count() + self.kept_open.run_count()
    }

    /// Gives the device all that is open, if it lies in more runs than the host can keep.
    pub fn limit_runs(&mut self) -> Result<(), Error> {
        if self.run_count() <= self.pages.max_runs() {
            return Ok(());
        }
        let unheld = |state: &Self, spans: Vec<Span>| -> Vec<Span> {
            spans.into_iter().filter(|span| !state.is_held(*span)).collect()
        };
        let kept = self.kept_open.runs().flat_map(|run| self.allocations.range(run.start..run.end));
        let kept = unheld(self, kept.map(|(_, allocation)| allocation.span).collect());
        self.expose(kept.into_iter().map(|span| span.start).collect())?;
        self.hand_over(unheld(self, self.open.runs().collect()), Access::Write)
    }

    fn walk_from(&self, work: Work<'_>) -> Walk {
        match work {
            Work::Kernel(pointers) => self.walk_from_arguments(pointers.iter().copied()),
            Work::Transfer(operands) => {
                let sources = operands.iter().filter(|operand| operand.access == Access::Read);
                self.walk_from_arguments(sources.map(|operand| operand.start))
            }
        }
    }

    fn is_on_device(&self, work: Work<'_>) -> Result<bool, Error> {
        match work {
            Work::Kernel(pointers) => {
                Ok(self.open.is_empty() && self.unexposed_for(pointers).next().is_none())
            }
            Work::Transfer(operands) => operands.iter().try_fold(true, |ready, operand| {
                let (allocation, blocks) = self.locate(operand)?;
                let in_the_way = match operand.access {
                    Access::Read => &self.dirty,
                    Access::Write => &self.open,
                };
                Ok(ready && allocation.place != Place::Unexposed && !in_the_way.overlaps(blocks))
            }),
        }
    }

    fn put_on_device(&mut self, work: Work<'_>) -> Result<(), Error> {
        match work {
            Work::Kernel(pointers) => {
                self.expose(self.unexposed_for(pointers).collect())?;
                self.hand_over(self.open.runs().collect(), Access::Write)
            }
            Work::Transfer(operands) => operands.iter().try_for_each(|operand| {
                let (allocation, blocks) = self.locate(operand)?;
                self.expose(vec![allocation.span.start])?;
                let runs = match operand.access {
                    Access::Read => self.dirty.within(blocks).collect(),
                    Access::Write => self.open.within(blocks).collect(),
                };
                self.hand_over(runs, operand.access)
            }),
        }
    }

    fn unexposed_for(&self, pointers: &[HostAddr]) -> impl Iterator<Item = HostAddr> {
        let all = (self.addressing == Addressing::Same).then_some(&self.unexposed);
        let named = pointers.iter().filter_map(|pointer| self.allocation_at(*pointer));
        let named = named.filter(|allocation| allocation.place == Place::Unexposed);
        all.into_iter().flatten().copied().chain(named.map(|allocation| allocation.span.start))
    }

    fn locate(&self, operand: &Operand) -> Result<(Allocation, Span), Error> {
        let span = Span::at(operand.start, operand.len.unwrap_or(0));
        let allocation = self.allocation_at(span.start).filter(|found| found.span.covers(span));
        let allocation = allocation.ok_or(Error::NotAllocated(span))?;
        let blocks = operand.len.map_or(allocation.pages(), |_| allocation.blocks(span));
        Ok((allocation, blocks))
    }

    /// Gives device pages to those of the allocations that have none. What the host has touched
    /// becomes Host; the rest is zero on the device already, and becomes Device without moving.
    fn expose(&mut self, starts: Vec<HostAddr>) -> Result<(), Error> {
        let mut watched = Vec::new();
        let exposed = starts.into_iter().try_for_each(|start| {
            let allocation = self.allocations[&start];
            if allocation.place != Place::Unexposed {
                return Ok(());
            }
            let segment = self.segment_of(&allocation);
            let pages = match segment.backing {
                Backing::Device(pages) => pages,
                // Even watching it would close a held page that has not been touched yet.
                _ if self.is_held(segment.span) => return self.demote(segment, Reason::Held),
                _ if !self.can_watch(segment.span) => {
                    return self.demote(segment, Reason::Scattered);
                }
                _ => {
                    let Some(pages) = self.device_pages(segment)? else {
                        return self.demote(segment, Reason::DeviceFull);
                    };
                    self.pages.stop_prefault(segment.span)?;
                    self.pages.watch(
                        segment.span,
                        self.pages.max_runs().saturating_sub(self.run_count()),
                    )?;
                    self.set_backing(segment, Backing::Device(pages));
                    self.watch_holes_beside(segment.span)?;
                    watched.push(segment);
                    pages
                }
            };
            if self.kept_open.overlaps(allocation.room()) {
                self.pages.close(allocation.pages().end.page())?;
            }
            // Watched by now, so no page can appear between this look and the upload.
            for run in self.pages.present(allocation.pages())? {
                self.open.insert(run);
                self.dirty.insert(run);
                // Never a held one: a segment with a hold was demoted above, unless it was watched
                // already, and then it is a slab, whose allocations are shorter than a granule.
                self.whole.insert(run.shrink_to(GRANULE));
            }
            self.set_place(allocation, Place::Mirrored(pages.at + (start - segment.span.start)));
            self.environment.report(Event::Exposed(allocation.span));
            Ok(())
        });
        let members = watched.into_iter().flat_map(|segment| self.members(segment));
        let bystanders: Vec<_> =
            members.filter(|member| member.place == Place::Unexposed).collect();
        bystanders.into_iter().try_for_each(|bystander| self.keep_open(bystander))?;
        exposed
    }

    /// Lets the GPU have `access` to open pages: they become Shared for a read, or Device.
    fn hand_over(&mut self, runs: Vec<Span>, access: Access) -> Result<(), Error> {
        let runs = self.demote_held(runs)?;
        let share = access == Access::Read && self.pages.can_write_protect();
        // Host writes stop first, so that none lands behind the upload.
        for run in &runs {
            if share {
                self.split(*run)?;
                self.pages.protect(*run, Access::Read)?;
            } else {
                self.split_edges(*run)?;
                self.pages.close(*run)?;
            }
        }
        let dirty: Vec<Span> = runs.iter().flat_map(|run| self.dirty.within(*run)).collect();
        // On failure the records still say Host, and a fault reopens the pages as they are.
        self.upload(&dirty)?;
        for run in runs {
            if share { self.dirty.remove(run) } else { self.forget(run) }
        }
        self.revealed.extend(self.pointers_in(&dirty));
        Ok(())
    }
}
