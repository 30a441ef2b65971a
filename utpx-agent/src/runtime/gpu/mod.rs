//! The GPU as the mirror sees it: one context at a time, and the program's work that is pending there.

mod binding;
mod device;
mod pending;
mod queues;

use std::ops::Range;
use std::time::Instant;

use utpx_mirror::addr::AliasAddr;

use self::binding::{Binding, BoundContext};
use self::pending::PendingWork;
use super::driver::{Context, Driver, Stream};
use super::failure::stop_if_untracked;
use super::ffi::Result;
use super::graphs::GraphUse;

pub struct Gpu {
    driver: &'static Driver,
    graphs: &'static GraphUse,
    /// What to add, wrapping, to a host address to get its device address. It is zero under `same`,
    /// and `None` where the library chooses.
    distance: Option<u64>,
    /// When a wait for the agent's own stream gives up.
    deadline: Option<Instant>,
    /// The only memory that a readback may be copied to.
    alias: Range<AliasAddr>,
    binding: Binding,
    pending: PendingWork,
}

impl Gpu {
    pub fn new(
        driver: &'static Driver,
        graphs: &'static GraphUse,
        alias: Range<AliasAddr>,
        distance: Option<u64>,
    ) -> Gpu {
        let (binding, pending) = (Binding::new(driver), PendingWork::new(driver, graphs));
        Gpu { driver, graphs, distance, deadline: None, alias, binding, pending }
    }

    pub fn set_deadline(&mut self, deadline: Option<Instant>) {
        self.deadline = deadline;
    }

    pub fn bound(&self) -> Option<BoundContext> {
        self.binding.get()
    }

    pub fn is_bound_to(&self, context: Context) -> bool {
        self.binding.is_to(context)
    }

    /// The mirror must have nothing in the context that was bound before.
    pub fn bind(&self, context: Context) -> Result<()> {
        self.binding.bind(context).map(|old| self.release_resources(old))
    }

    /// Leaves a context that still exists. The mirror must have nothing in it.
    pub fn unbind(&self) {
        self.release_resources(self.binding.take());
    }

    /// The bound context has been destroyed, with its streams, events and registrations.
    pub fn forget_context(&self) {
        self.binding.take();
        self.pending.take();
    }

    fn release_resources(&self, bound: Option<BoundContext>) {
        if let Some(bound) = bound {
            self.driver.destroy_stream(bound.stream);
            let _ = bound.readback_buffer.map(|buffer| self.driver.free_pinned(buffer));
            self.pending.take().destroy(self.driver);
        }
    }

    /// Whether work that this thread enqueues in `stream` runs in the bound context.
    #[inline]
    pub fn is_local(&self, stream: Stream) -> bool {
        self.is_bound_to(self.driver.current_context())
            && self.pending.is_local(&self.binding, stream)
    }

    /// This thread has enqueued work in a local stream.
    #[inline]
    pub fn note_work(&self, stream: Stream) {
        stop_if_untracked(self.pending.add(&self.binding, stream));
    }

    pub fn before_capture(&self) {
        stop_if_untracked(self.binding.run(|_| self.pending.before_capture()));
    }

    pub fn before_stream_destroy(&self, stream: Stream) {
        stop_if_untracked(self.binding.run(|_| self.pending.before_destroy(stream)));
    }

    /// The stream that has all admitted work, if there is just one. Where there may be graphs there
    /// is none, since a capture or a host function could be under way in it.
    pub fn only_stream(&self) -> Option<Stream> {
        self.pending.with_only_stream(|stream| stream).filter(|_| !self.has_kept_addresses())
    }

    /// Whether graphs or the like may contain device addresses that differ from the host's.
    pub fn has_kept_addresses(&self) -> bool {
        self.distance != Some(0) && self.graphs.may_keep_addresses()
    }
}
