//! One followed process. Each part owns its state, and this module says what a fork, an exec and a
//! GPU event do to them all.

mod coverage;
mod paging;
mod profile;
mod stacks;
mod threads;

use std::rc::Rc;

use anyhow::Result;
use utpx_common::api::Vendor;
use utpx_model::journal::{Journal, Listener};
use utpx_model::recorded::{Action, Event, Paging, ProcessId, VendorName};

use super::counts::KernelCounts;
use super::host::Host;
use crate::files::Reader;
use crate::probe::StackCopy;
use coverage::Coverage;
use paging::PagingSchedule;
use profile::Profile;
use stacks::Stacks;
pub use threads::Threads;

pub struct Process {
    pub profile: Profile,
    pub threads: Threads,
    pub coverage: Coverage,
    pub stacks: Stacks,
    paging: PagingSchedule,
    /// Known only if its fork was seen.
    parent: Option<u32>,
}

impl Process {
    /// `started` is in the journal's time.
    pub fn new(id: ProcessId, pid: u32, started: u64, host: &Rc<dyn Host>) -> Self {
        Self {
            profile: Profile::new(id, pid, started, host.clone()),
            threads: Threads::uncounted(),
            coverage: Coverage::default(),
            stacks: Stacks::new(pid, host.clone()),
            paging: PagingSchedule::default(),
            parent: None,
        }
    }

    /// Makes this the child of a fork at `time`. It has its parent's libraries, and none of its GPU
    /// state. `parent` is `None` if that is not followed.
    pub fn fork_from(&mut self, parent_pid: u32, parent: Option<&Self>, time: u64) {
        (self.parent, self.threads) = (Some(parent_pid), Threads::single());
        if let Some(parent) = parent {
            self.profile.inherit(&parent.profile);
            self.stacks.inherit(&parent.stacks);
            self.coverage.inherit(&parent.coverage, time, &mut self.profile);
        }
    }

    pub fn exec(&mut self, name: &[u8]) {
        self.profile.exec(name);
        self.coverage.exec();
        self.stacks.exec();
        self.paging = PagingSchedule::default();
    }

    pub fn parent(&self) -> Option<u32> {
        self.parent
    }

    /// Appends a reading of KFD's counters if the verdict needs them, and one is due or `is_forced`.
    /// `time` is the journal's.
    pub fn read_paging(
        &mut self,
        time: u64,
        is_forced: bool,
        host: &dyn Host,
        counts: &dyn KernelCounts,
        journal: &mut Journal<impl Listener>,
    ) -> Result<()> {
        let info = self.profile.info();
        if !info.vendors.contains(&VendorName(Vendor::Hip))
            || !(is_forced || self.paging.is_due(time))
        {
            return Ok(());
        }
        let state = journal.aggregator().process(self.profile.id());
        let Some((_, earlier)) = state.and_then(|(_, it)| it.managed_since()) else {
            return Ok(());
        };
        let launches = counts.launches(info.pid)?;
        if launches > earlier {
            self.paging.note_attempt(time);
            let reading =
                host.page_counts(info.pid).map(|counts| Paging { time, launches, counts });
            if let Some(reading) = reading.filter(|it| self.paging.accepts(*it)) {
                self.profile.append(Event::Paging(reading), journal);
            }
        }
        Ok(())
    }

    /// Appends a GPU event to the journal, with its stack and its kernel's name resolved.
    pub fn record(
        &mut self,
        mut event: Event,
        stack: Option<StackCopy>,
        now: u64,
        reader: &mut Reader,
        journal: &mut Journal<impl Listener>,
    ) {
        let (aggregator, mut new_stack) = (journal.aggregator(), None);
        match &mut event {
            Event::Call(call) => {
                // A call that uses a device shows that the vendor's runtime has opened the GPUs.
                if matches!(call.action, Action::Allocate { .. } | Action::NewContext { .. }) {
                    self.profile.find_gpus(call.function.vendor, aggregator.header());
                }
                if let Some(copy) = stack {
                    let is_full =
                        aggregator.header().stacks.covers(&call.function) && copy.is_deep();
                    (call.stack, new_stack) = self.stacks.intern(&copy, is_full, reader, now);
                }
            }
            Event::FirstLaunch { handle, guess, .. } => {
                self.coverage.note_launch();
                let totals = aggregator.process(self.profile.id()).map(|(_, totals)| totals);
                // A HIP kernel's handle is a variable with the kernel's name, which serves when the
                // kernel's registration was missed.
                if guess.is_empty() && !totals.is_some_and(|totals| totals.knows_kernel(*handle)) {
                    *guess = self.stacks.variable_at(*handle, reader, now).unwrap_or_default();
                }
            }
            _ => {}
        }
        if let Some(frames) = new_stack {
            self.profile.append(Event::Stack(frames), journal);
        }
        self.profile.append(event, journal);
    }
}
