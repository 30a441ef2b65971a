//! One sparse memory file, mapped twice: the program's view and the alias.
//!
//! Both start inaccessible, so that `mlockall` does not fill them, and stay out of children and
//! core dumps, which would copy or fill them.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, fallocate, fcntl};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::fstat;
use nix::unistd::{Whence, ftruncate, lseek};

use super::failed;
use crate::addr::{AliasAddr, HostAddr, PAGE, Span};
use crate::mirror::{Access, GRANULE, PagesError};

/// Since Linux 6.1.
const MADV_COLLAPSE: c_int = 25;

#[derive(Clone, Copy, Debug)]
pub enum Placement {
    /// Over a range that the GPU's driver has reserved for the agent.
    Reserved(HostAddr),
    /// At this address, if nothing is there.
    Vacant(HostAddr),
}

pub struct Arena {
    file: OwnedFd,
    inode: (u64, u64),
    span: Span,
    alias: AliasAddr,
    /// Whether the kernel has `MADV_POPULATE_READ` and `_WRITE`, as it does since Linux 5.14.
    can_populate: bool,
}

impl Arena {
    /// The longest file that the process may make. Trying for more would kill it.
    pub fn max_len() -> u64 {
        getrlimit(Resource::RLIMIT_FSIZE).map_or(0, |(soft, _)| soft)
    }

    pub fn new(placement: Placement, len: u64) -> Result<Arena, PagesError> {
        // SAFETY: the name is a C string, and a successful call returns a new descriptor.
        let file = unsafe {
            let fd = libc::memfd_create(c"utpx".as_ptr(), libc::MFD_CLOEXEC);
            OwnedFd::from_raw_fd(Errno::result(fd).map_err(failed("memfd_create"))?)
        };
        let file = out_of_the_way(file);
        ftruncate(&file, len.cast_signed()).map_err(failed("ftruncate"))?;
        let stat = fstat(&file).map_err(failed("fstat"))?;

        let alias = map_aligned(&file, len)?;
        let view = match placement {
            Placement::Reserved(at) => map(&file, at.0, len, libc::MAP_FIXED),
            Placement::Vacant(at) => map(&file, at.0, len, libc::MAP_FIXED_NOREPLACE),
        };
        // SAFETY: the alias was mapped just above, and nothing else knows of it.
        let view = view.inspect_err(|_| _ = unsafe { libc::munmap(alias as _, len as usize) })?;
        let arena = Arena {
            file,
            inode: (stat.st_dev, stat.st_ino),
            span: Span::at(HostAddr(view), len),
            alias: AliasAddr(alias),
            // SAFETY: the range is empty, so the kernel checks only that it knows the advice.
            can_populate: unsafe { libc::madvise(alias as _, 0, libc::MADV_POPULATE_READ) } == 0,
        };
        for at in [view, alias] {
            for advice in [libc::MADV_DONTFORK, libc::MADV_DONTDUMP] {
                arena.advise(at, len, advice).map_err(failed("madvise"))?;
            }
        }
        Ok(arena)
    }

    pub fn span(&self) -> Span {
        self.span
    }

    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    pub fn alias(&self, addr: HostAddr) -> AliasAddr {
        self.alias_of(Span::at(addr, 0))
    }

    /// Panics unless all of `span` is in the arena.
    pub fn alias_of(&self, span: Span) -> AliasAddr {
        self.alias + self.offset(span)
    }

    /// In both the view and the alias.
    pub fn set_accessible(&self, span: Span, accessible: bool) -> Result<(), PagesError> {
        let access = accessible.then_some(Access::Write);
        self.protect(self.alias.0, span, access).and_then(|()| self.protect_view(span, access))
    }

    pub fn protect_view(&self, span: Span, access: Option<Access>) -> Result<(), PagesError> {
        self.protect(self.span.start.0, span, access)
    }

    fn protect(&self, base: u64, span: Span, access: Option<Access>) -> Result<(), PagesError> {
        let protection = match access {
            None => libc::PROT_NONE,
            Some(Access::Read) => libc::PROT_READ,
            Some(Access::Write) => libc::PROT_READ | libc::PROT_WRITE,
        };
        let at = (base + self.offset(span)) as *mut c_void;
        // SAFETY: the range lies in one of the arena's own mappings.
        let result = unsafe { libc::mprotect(at, span.len() as usize, protection) };
        Errno::result(result).map(drop).map_err(failed("mprotect"))
    }

    /// The range must be accessible. The program may be writing there, and then gets what it
    /// would from a kernel that read at the same moment.
    pub fn read(&self, start: HostAddr, words: &mut [u64]) {
        let from = self.alias_of(Span::at(start, size_of_val(words) as u64));
        // SAFETY: the range lies in the alias, to which no reference exists.
        unsafe { ptr::copy_nonoverlapping(from.0 as *const u64, words.as_mut_ptr(), words.len()) };
    }

    pub fn discard(&self, span: Span) -> Result<(), PagesError> {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let (offset, len) = (self.offset(span).cast_signed(), span.len().cast_signed());
        fallocate(self.file()?, mode, offset, len).map_err(failed("fallocate"))
    }

    /// The range must be accessible.
    pub fn populate(&self, span: Span) -> Result<(), PagesError> {
        let at = self.alias_of(span).0;
        if !self.can_populate {
            touch(at, span.len());
            return Ok(());
        }
        self.advise(at, span.len(), libc::MADV_POPULATE_WRITE)
            .map_err(failed("madvise(MADV_POPULATE_WRITE)"))
    }

    /// Creates the missing pages of whole granules, as huge pages if the kernel can.
    pub fn make_huge(&self, span: Span) {
        // The kernel collapses only what has a page already.
        let seeded = span.pieces(GRANULE).try_for_each(|it| self.populate(it.start.page()));
        let collapse = || self.advise(self.alias(span.start).0, span.len(), MADV_COLLAPSE);
        let collapsed = || match collapse() {
            Err(Errno::EAGAIN) => collapse(),
            result => result,
        };
        if seeded.is_ok() && collapsed().is_err() {
            let _ = self.populate(span);
        }
    }

    pub fn present(&self, mut span: Span) -> Result<Vec<Span>, PagesError> {
        let mut runs = Vec::new();
        while let Some(run) = self.first_present(span)? {
            runs.push(run);
            span.start = run.end;
        }
        Ok(runs)
    }

    /// Asks the file and not the page tables, so that pages in swap count.
    pub fn first_present(&self, span: Span) -> Result<Option<Span>, PagesError> {
        if span.is_empty() {
            return Ok(None);
        }
        let file = self.file()?;
        let seek = |from: HostAddr, whence| match lseek(
            file,
            (from - self.span.start).cast_signed(),
            whence,
        ) {
            Ok(offset) => Ok(span.end.min(self.span.start + offset.cast_unsigned())),
            Err(Errno::ENXIO) => Ok(span.end),
            Err(errno) => Err(failed("lseek")(errno)),
        };
        let start = seek(span.start, Whence::SeekData)?;
        let end = if start < span.end { seek(start, Whence::SeekHole)? } else { start };
        Ok((start < end).then_some(Span { start, end }))
    }

    /// Maps the file's pages into the program's view, where nothing may be set to fault.
    pub fn map_pages(&self, span: Span) -> Result<(), PagesError> {
        if !self.can_populate {
            // Only userfaultfd tells an unmapped page from a mapped one, and it needs Linux 5.14.
            return Ok(());
        }
        self.advise(self.span.start.0 + self.offset(span), span.len(), libc::MADV_POPULATE_READ)
            .map_err(failed("madvise(MADV_POPULATE_READ)"))
    }

    /// Takes the pages out of the program's view; the file keeps them.
    pub fn unmap_pages(&self, span: Span) -> Result<(), PagesError> {
        let advise =
            |advice| self.advise(self.span.start.0 + self.offset(span), span.len(), advice);
        match advise(libc::MADV_DONTNEED) {
            // The program has locked its memory.
            Err(Errno::EINVAL) => advise(libc::MADV_DONTNEED_LOCKED),
            result => result,
        }
        .map_err(failed("madvise(MADV_DONTNEED)"))
    }

    /// The file, unless the program has closed the descriptor, perhaps for a file of its own.
    fn file(&self) -> Result<&OwnedFd, PagesError> {
        match fstat(&self.file) {
            Ok(stat) if (stat.st_dev, stat.st_ino) == self.inode => Ok(&self.file),
            _ => Err(failed("fstat")(Errno::EBADF)),
        }
    }

    fn offset(&self, span: Span) -> u64 {
        assert!(self.span.covers(span), "{span:?} is outside the arena");
        span.start - self.span.start
    }

    /// `at` is in the view or the alias.
    fn advise(&self, at: u64, len: u64, advice: c_int) -> nix::Result<()> {
        // SAFETY: the range is the arena's, and none of the advice given changes what a shared
        // mapping holds.
        Errno::result(unsafe { libc::madvise(at as *mut c_void, len as usize, advice) }).map(drop)
    }
}

/// Only an arena that failed a start-up check is dropped.
impl Drop for Arena {
    fn drop(&mut self) {
        // The GPU may still know the addresses, so they stay taken.
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        let len = self.span.len() as usize;
        // SAFETY: both ranges are the arena's, and no allocation was made in it.
        unsafe {
            libc::mmap(self.span.start.0 as *mut c_void, len, libc::PROT_NONE, flags, -1, 0);
            libc::munmap(self.alias.0 as *mut c_void, len);
        }
    }
}

/// Reading a hole of a shared memory file makes a page there. `at` is in an accessible alias.
fn touch(at: u64, len: u64) {
    for page in (at..at + len).step_by(PAGE as usize) {
        // SAFETY: the alias is readable there, and the value is not used.
        unsafe { (page as *const u8).read_volatile() };
    }
}

fn map(file: &OwnedFd, at: u64, len: u64, flags: c_int) -> Result<u64, PagesError> {
    let (at, flags) = (at as *mut c_void, libc::MAP_SHARED | flags);
    // SAFETY: a mapping is replaced only where the range is the agent's already.
    let mapped =
        unsafe { libc::mmap(at, len as usize, libc::PROT_NONE, flags, file.as_raw_fd(), 0) };
    if mapped == libc::MAP_FAILED { Err(failed("mmap")(Errno::last())) } else { Ok(mapped as u64) }
}

/// Anywhere that huge pages can be mapped. The kernel aligns a mapping only where they are its default.
fn map_aligned(file: &OwnedFd, len: u64) -> Result<u64, PagesError> {
    let room = map(file, 0, len + GRANULE, 0)?;
    let at = room.next_multiple_of(GRANULE);
    let mapped = map(file, at, len, libc::MAP_FIXED);
    let kept = if mapped.is_ok() { len } else { 0 };
    for (start, end) in [(room, at), (at + kept, room + len + GRANULE)] {
        // SAFETY: the range is what is left of `room`, of which nothing else knows.
        unsafe { libc::munmap(start as *mut c_void, (end - start) as usize) };
    }
    mapped
}

/// Moves a descriptor away from the low numbers, which programs overwrite with `dup2`.
pub fn out_of_the_way(fd: OwnedFd) -> OwnedFd {
    match fcntl(&fd, FcntlArg::F_DUPFD_CLOEXEC(500)) {
        // SAFETY: the call returned a new descriptor.
        Ok(high) => unsafe { OwnedFd::from_raw_fd(high) },
        Err(_) => fd,
    }
}
