//! Allocating and freeing within the arena.
//!
//! An unused page follows each allocation, so a pointer just past one belongs to no other. Free
//! space holds zeros on both sides, as fresh managed memory does.

use super::state::{Allocation, Backing, Place, Segment, State};
use super::{Access, Device, Error, GRANULE, HostPages};
use crate::Event;
use crate::addr::{HostAddr, PAGE, Span};

/// Allocations below this share a granule, so that each does not cost one on the device.
pub const SMALL: u64 = GRANULE / 2;

impl<D: Device, P: HostPages> State<D, P> {
    pub fn allocate(&mut self, len: u64) -> Result<Option<HostAddr>, Error> {
        if len > self.pages.arena().len() {
            return Ok(None);
        }
        let room = len.next_multiple_of(PAGE) + PAGE;
        let start = if len < SMALL {
            self.take_from_slab(room)?
        } else {
            self.add_segment(room, len)?.map(|segment| segment.span.start)
        };
        let Some(start) = start else { return Ok(None) };

        self.next_id += 1;
        let allocation =
            Allocation { span: Span::at(start, len), id: self.next_id, place: Place::Unexposed };
        if self.segment_of(&allocation).is_watched() {
            self.keep_open(allocation)?;
        } else {
            self.pages.start_prefault(allocation.pages());
        }
        self.set_place(allocation, Place::Unexposed);
        self.status.mirrored.add(1);
        self.status.mirrored_bytes.add(len);
        self.environment.report(Event::Allocated(allocation.span));
        Ok(Some(start))
    }

    /// Lets an unexposed allocation in a watched segment behave as plain memory, in system calls too.
    pub fn keep_open(&mut self, allocation: Allocation) -> Result<(), Error> {
        // Where runs are limited, the unused page opens too, so that neighbours make one run.
        let limited = self.pages.max_runs() < usize::MAX;
        let span = if limited { allocation.room() } else { allocation.pages() };
        self.pages.populate(span)?;
        self.kept_open.insert(allocation.room());
        Ok(self.pages.open(span, Access::Write)?)
    }

    fn take_from_slab(&mut self, room: u64) -> Result<Option<HostAddr>, Error> {
        if let Some(span) = self.free_in_slabs.take(room) {
            return Ok(Some(span.start));
        }
        let Some(slab) = self.add_segment(GRANULE, GRANULE)? else { return Ok(None) };
        // The last page stays out, so that the free space of two slabs never merges.
        self.free_in_slabs.give(Span::at(slab.span.start + room, GRANULE - room - PAGE));
        Ok(Some(slab.span.start))
    }

    /// The allocation is freed even when the result is the error of earlier GPU work.
    pub fn free(&mut self, start: HostAddr) -> Result<(), Error> {
        let allocation =
            *self.allocations.get(&start).ok_or(Error::NotAllocated(Span::at(start, 0)))?;
        let waited = match self.wait_for_program() {
            Err(error @ (Error::Busy | Error::Pages(_))) => return Err(error),
            waited => waited,
        };
        self.drop_holds(allocation.pages());
        self.wiped_on_fork.remove(allocation.room());
        self.kept_open.remove(allocation.room());
        self.allocations.remove(&start);
        self.unexposed.remove(&start);
        self.unsearched.remove(&start);
        self.forget(allocation.pages());
        self.drop_habits(allocation.room());
        self.environment.report(Event::Freed(allocation.span));

        let segment = self.segment_of(&allocation);
        if self.members(segment).next().is_none() {
            self.remove_segment(segment)?;
        } else if segment.backing != Backing::Host {
            if segment.is_watched() {
                self.pages.close(allocation.room())?;
            }
            if self.pages.permitted_len(allocation.room(), Access::Write) < allocation.room().len()
            {
                self.permit_pages(allocation.room(), Some(Access::Write))?;
            }
            self.pages.discard(allocation.room())?;
            if let Place::Mirrored(device) = allocation.place {
                self.device.zero(device, allocation.pages().len())?;
                self.device.finish()?;
            }
            self.free_in_slabs.give(allocation.room());
        }
        waited
    }

    pub fn free_all(&mut self) -> Result<(), Error> {
        self.allocations.clear();
        self.unexposed.clear();
        self.unsearched.clear();
        self.holds.clear();
        self.loans.clear();
        self.habits.clear();
        self.wiped_on_fork.remove(self.pages.arena());
        self.lent.remove(self.pages.arena());
        self.forget(self.pages.arena());
        while let Some((_, &segment)) = self.segments.first_key_value() {
            self.remove_segment(segment)?;
        }
        Ok(())
    }

    fn remove_segment(&mut self, segment: Segment) -> Result<(), Error> {
        self.set_backing(segment, Backing::None);
        self.segments.remove(&segment.span.start);
        self.free_in_slabs.withdraw(segment.span);
        self.remapped.remove(segment.span);
        let unpinned = self.unpin(segment.span);
        let released = match segment.backing {
            Backing::None => Ok(()),
            Backing::Reserved(pages) => self.device.release(pages.base, pages.len),
            Backing::Device(pages) => {
                self.pages.unwatch(segment.span)?;
                self.device.release(pages.base, pages.len)
            }
            Backing::Host => self.device.unmap_host(segment.span.start),
        };
        self.pages.stop_prefault(segment.span)?;
        self.make_hole(segment.span)?;
        match unpinned.and(released) {
            Ok(()) => self.vacancies.give(segment.span),
            // The GPU may still map the old pages there, so the addresses are never used again.
            Err(error) => self.environment.report(Event::Retired(segment.span, error)),
        }
        Ok(())
    }
}
