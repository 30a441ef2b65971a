//! Keeping `pending` up to date as the program queues work, captures graphs and destroys streams.
//! All work that the mirror has admitted must stay within reach of a wait.

use std::sync::atomic::Ordering;

use utpx_mirror::Device;

use super::Gpu;
use crate::runtime::driver::Stream;
use crate::runtime::ffi::Result;

impl Gpu {
    /// Whether `stream`, used from the home context, belongs to it. Each is asked about once.
    pub fn owns(&self, stream: Stream) -> bool {
        if stream.0 <= Stream::PER_THREAD.0
            || self.is_noted(stream)
            || self.pending().own_streams.contains(&stream)
        {
            return true;
        }
        // Nothing runs in a stream that is capturing or invalid, and asking could do harm.
        if self.driver.is_capturing(stream) {
            return true;
        }
        let owned =
            self.driver.dialect.context_of(stream).is_none_or(|context| self.is_home(context));
        self.pending().own_streams.extend(owned.then_some(stream));
        owned
    }

    /// Notes that the calling thread, in the home context, has queued work in `stream`.
    pub fn queued(&self, stream: Stream) -> Result<()> {
        // A capture that begins after this look finds the stream, with the work already in it.
        if self.is_noted(stream) && !self.captures.load(Ordering::SeqCst) {
            return Ok(());
        }
        let mut pending = self.pending();
        // Read under the lock, so that `before_capture` sees every stream noted before it.
        let captures = self.captures.load(Ordering::SeqCst);
        if captures && self.driver.is_capturing(stream) {
            self.builds_graphs.store(true, Ordering::Relaxed);
            return Ok(());
        }
        if captures || stream == Stream::PER_THREAD {
            return self.at_home(|_| pending.mark(self.driver, stream));
        }
        pending.add(stream);
        self.noted.store(stream.0, Ordering::SeqCst);
        Ok(())
    }

    fn is_noted(&self, stream: Stream) -> bool {
        self.noted.load(Ordering::SeqCst) == stream.0
    }

    /// The one stream that holds all admitted work, if there is one. Where there may be graphs, a
    /// capture may be under way in it, or a host function.
    pub fn only_stream(&self) -> Option<Stream> {
        let has_graphs = self.captures.load(Ordering::SeqCst) || (&self).may_keep_addresses();
        self.pending().only_stream().filter(|_| !has_graphs)
    }

    pub fn before_capture(&self) -> Result<()> {
        self.at_home(|_| {
            if self.driver.constants().capture_spoils_events {
                self.pending().wait(self.driver)
            } else {
                self.pending().mark_all(self.driver)
            }
        })
    }

    pub fn before_destroy(&self, stream: Stream) -> Result<()> {
        self.at_home(|_| self.pending().detach(self.driver, stream))
    }

    /// The program has described work to run later, which keeps the addresses that it was given.
    pub fn note_kept_addresses(&self) {
        self.describes_work.store(true, Ordering::Relaxed);
    }
}
