//! Serving the host's access to a page that is closed or write-protected.

use std::time::Instant;

use super::spans::SpanSet;
use super::state::{Allocation, BLOCK, State};
use super::{Access, Device, DeviceError, Error, Failure, Fault, GRANULE, HostPages};
use crate::Event;
use crate::addr::{HostAddr, Span};

/// The most that one fault opens, or plans to read ahead.
const MAX_WINDOW: u64 = 32 << 20;
/// A scan that has written this much is expected to write what it reads next.
const WRITING_SCAN: u64 = 4 * BLOCK;

impl<D: Device, P: HostPages> State<D, P> {
    /// Returns whether the address is one that the program may use.
    pub fn serve(&mut self, fault: Fault, in_host_function: bool) -> Result<bool, Error> {
        self.environment.report(Event::Fault(fault));
        if !in_host_function {
            self.limit_runs()?;
        }
        let page = fault.addr.page();
        let segment = self.segment_at(page.start);
        match self.mirror_around(page) {
            Some(allocation) if in_host_function => self.lend(allocation, page)?,
            Some(allocation) => self.serve_mirrored(allocation, page, fault.access)?,
            // Padding, or an unexposed page that the kernel unmapped: there is nothing to fetch.
            None if segment.is_some_and(|segment| segment.is_watched()) => {
                self.reopen(page, Access::Write)?
            }
            // A use after free, or freed or demoted since the fault was reported.
            None => self.retract_hole_at(page).and_then(|()| Ok(self.pages.wake(page)?))?,
        }
        self.last_fault = Some((fault.thread, Instant::now()));
        Ok(segment.is_some())
    }

    fn serve_mirrored(
        &mut self,
        allocation: Allocation,
        page: Span,
        access: Access,
    ) -> Result<(), Error> {
        let access = if self.pages.can_write_protect() { access } else { Access::Write };
        let block = allocation.blocks(page);
        let (opened, access) = match self.open.run_at(page.start) {
            None => self.serve_closed(allocation, page, access)?,
            Some(_) if self.dirty.overlaps(page) => return self.reopen(page, Access::Write),
            Some(_) if access == Access::Read => return self.reopen(page, Access::Read),
            Some(run) => {
                let window = window(block, self.dirty.gap_at(page.start, run), &self.dirty);
                self.make_writable(window)?;
                (window, access)
            }
        };
        // Anything longer is a scan, and no habit.
        if block.covers(opened) {
            self.note_use(page, block, access);
        }
        Ok(())
    }

    /// Returns the window that is fetched or planned, and what it is opened for.
    fn serve_closed(
        &mut self,
        allocation: Allocation,
        page: Span,
        access: Access,
    ) -> Result<(Span, Access), Error> {
        let block = allocation.blocks(page);
        let closed = self.open.gap_at(page.start, allocation.pages());
        let written = self.dirty.run_at(HostAddr(block.clip(closed).start.0 - 1));
        let writes = access == Access::Write || written.is_some_and(|it| it.len() >= WRITING_SCAN);
        let (access, behind) =
            if writes { (Access::Write, &self.dirty) } else { (Access::Read, &self.open) };
        let window = window(block, closed, behind);
        self.fetch_and_plan(window, page.start, access)?;
        Ok((window, access))
    }

    /// Device to Shared or Host.
    pub fn fetch(&mut self, span: Span, access: Access) -> Result<(), Error> {
        if let Err(error) = self.wait_for_program().and_then(|()| self.download_and_compare(span)) {
            survive(self.environment, error)?;
            self.pages.populate(span)?;
        }
        self.status.faults.add(1);
        self.open_fetched(span, access)
    }

    /// Shared to Host.
    pub fn make_writable(&mut self, span: Span) -> Result<(), Error> {
        // A queued copy may have yet to read the device's pages, which the next upload replaces.
        match self.wait_for_program() {
            // With the device gone, the host's copy is the only one, and it is up to date.
            Err(Error::Device(error))
                if matches!(error.failure, Failure::Crashed | Failure::ShutDown) => {}
            other => other?,
        }
        self.status.faults.add(1);
        self.dirty.insert(span);
        Ok(self.pages.protect(span, Access::Write)?)
    }

    /// The records allow the access. Either another thread's fault has opened the page since, or
    /// the page tables lag: the kernel unmapped the page, or an upload failed.
    pub fn reopen(&mut self, page: Span, access: Access) -> Result<(), Error> {
        if self.whole.overlaps(page) {
            return Ok(self.pages.open_huge(page.grow_to(GRANULE))?);
        }
        self.pages.populate(page)?;
        self.pages.open(page, access)?;
        if access == Access::Write {
            self.pages.protect(page, access)?;
        }
        Ok(self.pages.wake(page)?)
    }
}

/// After its own kernel has crashed, a program must be able to go on and see the GPU's error.
pub fn survive(environment: &dyn crate::Environment, error: Error) -> Result<(), Error> {
    let Error::Device(error @ DeviceError { failure: Failure::Crashed, .. }) = error else {
        return Err(error);
    };
    environment.report(Event::DeviceCrashed(error));
    Ok(())
}

/// What to open for a fault in `block`, within `limit`. A run of `done` that leads up to the fault,
/// from either side, is taken for a scan and is doubled. No state is kept, so any number of
/// threads can scan at once.
pub fn window(block: Span, limit: Span, done: &SpanSet) -> Span {
    let block = block.clip(limit);
    let reach = |addr| done.run_at(addr).map_or(0, |run| run.len().min(MAX_WINDOW));
    let (before, after) = (reach(HostAddr(block.start.0 - 1)), reach(block.end));
    let wanted = if before > 0 {
        let wanted = Span::at(block.start, before.max(block.len()));
        // Ending on a granule's edge lets the next window open whole ones.
        let whole = wanted.shrink_to(GRANULE);
        if whole.is_empty() { wanted } else { Span { end: whole.end, ..wanted } }
    } else {
        Span { start: HostAddr(block.end.0 - after.max(block.len())), end: block.end }
    };
    wanted.clip(limit)
}
