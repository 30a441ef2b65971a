//! The traits through which the mirror reaches the GPU, the host's page tables and its process.

mod device;
mod environment;
mod host_pages;

use utpx_common::settings::Addressing;
use utpx_common::status::Status;

pub use self::device::{Device, Footprint};
pub use self::environment::{Environment, Event, UnmirroredMemory};
pub use self::host_pages::{Access, Fault, HostPages};
use crate::addr::Span;
use crate::error::{DeviceError, Failure};

/// Everything outside the mirror. None of it needs the mirror's locks.
#[derive(Clone, Copy)]
pub struct Backend<'a> {
    pub device: &'a dyn Device,
    pub pages: &'a dyn HostPages,
    pub unmirrored: &'a dyn UnmirroredMemory,
    pub environment: &'a dyn Environment,
    pub status: &'a Status,
    pub addressing: Addressing,
}

impl Backend<'_> {
    pub fn report(&self, event: Event<'_>) {
        self.environment.report(event);
    }

    /// What a page must be opened for to allow `access`. Without write protection, a read opens it
    /// for writing too.
    pub fn granted(&self, access: Access) -> Access {
        if self.pages.can_write_protect() { access } else { Access::Write }
    }

    /// The host's copy of `span`.
    pub fn read_words(&self, span: Span) -> Vec<u64> {
        let mut words = vec![0; span.len() as usize / size_of::<u64>()];
        self.pages.read(span.start, &mut words);
        words
    }

    /// After its own kernel has crashed, a program must be able to go on and see the GPU's error.
    pub fn tolerate_crash(&self, error: DeviceError) -> Result<(), DeviceError> {
        if error.failure != Failure::Crashed {
            return Err(error);
        }
        self.report(Event::DeviceCrashed(error));
        Ok(())
    }
}
