//! `HostPages` on userfaultfd: shared memory, seen by the program through a mapping that faults
//! and by the GPU's copy engine through one that does not.

mod arena;
mod server;
mod uffd;

use std::io;
use std::sync::Arc;

use nix::errno::Errno;

pub use self::arena::{Arena, Placement};
pub use self::server::FaultSource;
use self::uffd::Userfaultfd;
use crate::addr::{AliasAddr, HostAddr, Span};
use crate::log::log;
use crate::mirror::{Access, GRANULE, HostPages, PagesError};

pub struct UffdPages {
    arena: Arena,
    uffd: Arc<Userfaultfd>,
    can_protect: bool,
}

impl UffdPages {
    pub fn new(arena: Arena) -> Result<UffdPages, PagesError> {
        let uffd = Userfaultfd::new()?;
        if !uffd.serves_system_calls {
            log!(
                Info,
                "without CAP_SYS_PTRACE, a system call on managed memory that the GPU has fails \
                 with EFAULT"
            );
        }
        let mut pages = UffdPages { arena, uffd: Arc::new(uffd), can_protect: false };
        // Opening read-only came with Linux 6.4, and has no feature bit.
        let page = pages.scratch().start.page();
        pages.provide(pages.scratch())?;
        pages.populate(page)?;
        pages.watch(page)?;
        pages.can_protect = pages.uffd.has_write_protect && pages.open(page, Access::Read).is_ok();
        pages.unwatch(page)?;
        Ok(pages)
    }

    /// A granule outside the arena, for start-up checks.
    pub fn scratch(&self) -> Span {
        Span::at(self.arena.span().start, GRANULE)
    }

    pub fn fault_source(&self) -> FaultSource {
        FaultSource(self.uffd.clone())
    }
}

impl HostPages for UffdPages {
    fn arena(&self) -> Span {
        Span { start: self.scratch().end, end: self.arena.span().end }
    }

    fn alias(&self, addr: HostAddr) -> AliasAddr {
        self.arena.alias(addr)
    }

    fn can_protect(&self) -> bool {
        self.can_protect
    }

    fn provide(&self, span: Span) -> Result<(), PagesError> {
        self.arena.set_accessible(span, true)
    }

    fn retract(&self, span: Span) -> Result<(), PagesError> {
        self.arena.set_accessible(span, false)
    }

    fn read(&self, start: HostAddr, words: &mut [u64]) {
        self.arena.read(start, words);
    }

    fn discard(&self, span: Span) -> Result<(), PagesError> {
        self.arena.discard(span)
    }

    fn populate(&self, span: Span) -> Result<(), PagesError> {
        self.arena.populate(span)
    }

    fn present(&self, span: Span) -> Result<Vec<Span>, PagesError> {
        self.arena.present(span)
    }

    fn watch(&self, span: Span) -> Result<(), PagesError> {
        self.uffd.register(span)
    }

    fn unwatch(&self, span: Span) -> Result<(), PagesError> {
        self.uffd.unregister(span)?;
        self.uffd.wake(span)
    }

    fn close(&self, span: Span) -> Result<(), PagesError> {
        self.arena.unmap_pages(span)
    }

    fn open(&self, span: Span, access: Access) -> Result<(), PagesError> {
        self.uffd.map_pages(span, access)
    }

    fn protect(&self, span: Span, access: Access) -> Result<(), PagesError> {
        if access == Access::Write && !self.can_protect {
            return self.wake(span);
        }
        self.uffd.protect(span, access)
    }

    fn wake(&self, span: Span) -> Result<(), PagesError> {
        self.uffd.wake(span)
    }
}

fn failed(call: &'static str) -> impl Fn(Errno) -> PagesError {
    move |errno| PagesError { call, cause: io::Error::from(errno) }
}
