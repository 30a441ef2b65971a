//! Allocations of 64-bit words. The GPU changes them unseen by the compiler, so they are only ever
//! copied to and from, and no reference to their contents exists.

use std::fs::File;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;

use super::library::Library;

pub const WORD: usize = size_of::<u64>();
const ATTACH_GLOBAL: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Managed,
    Pinned,
    Device,
}

/// Freed on drop, which waits for queued work.
pub struct Buffer<'gpu> {
    library: &'gpu Library,
    kind: Kind,
    address: u64,
    words: usize,
}

/// Bytes that the GPU library may read and write.
#[derive(Clone, Copy)]
pub struct Span<'memory> {
    pub(super) address: u64,
    pub(super) len: usize,
    memory: PhantomData<&'memory ()>,
}

impl<'memory> Span<'memory> {
    pub fn pageable(bytes: &'memory mut [u8]) -> Self {
        Self { address: bytes.as_mut_ptr() as u64, len: bytes.len(), memory: PhantomData }
    }

    pub fn address(self) -> u64 {
        self.address
    }

    pub(super) fn words(self) -> u64 {
        assert!(self.address.is_multiple_of(WORD as u64));
        (self.len / WORD) as u64
    }
}

impl<'gpu> Buffer<'gpu> {
    pub(super) fn new(library: &'gpu Library, kind: Kind, words: usize) -> Result<Self> {
        let (mut address, len) = (0, words * WORD);
        // SAFETY: each call only writes the address.
        unsafe {
            match kind {
                Kind::Managed => library.allocate_managed(&mut address, len, ATTACH_GLOBAL),
                Kind::Pinned => library.allocate_pinned(&mut address, len, 0),
                Kind::Device => library.allocate_device(&mut address, len),
            }
        }?;
        ensure!(address != 0, "an allocation of {len} bytes succeeded, and gave a null pointer");
        Ok(Self { library, kind, address, words })
    }

    pub fn all(&self) -> Span<'_> {
        self.words(0..self.words)
    }

    pub fn words(&self, range: Range<usize>) -> Span<'_> {
        self.bytes(range.start * WORD..range.end * WORD)
    }

    pub fn bytes(&self, range: Range<usize>) -> Span<'_> {
        assert!(range.start <= range.end && range.end <= self.words * WORD);
        Span { address: self.address + range.start as u64, len: range.len(), memory: PhantomData }
    }

    pub(super) fn on_host(&self, range: Range<usize>) -> *mut u64 {
        assert!(self.kind != Kind::Device);
        self.words(range).address as *mut u64
    }

    /// Reads with the CPU.
    pub fn read(&self, range: Range<usize>) -> Vec<u64> {
        let mut words = vec![0; range.len()];
        // SAFETY: the range is inside the allocation, which the host can access.
        unsafe { ptr::copy_nonoverlapping(self.on_host(range), words.as_mut_ptr(), words.len()) };
        words
    }

    /// Writes with the CPU. Threads must keep to separate words.
    pub fn write(&self, at: usize, words: &[u64]) {
        let to = self.on_host(at..at + words.len());
        // SAFETY: as in `read`.
        unsafe { ptr::copy_nonoverlapping(words.as_ptr(), to, words.len()) };
    }

    /// Fills the words with one `read(2)`.
    pub fn read_from(&self, range: Range<usize>, file: &File) -> Result<()> {
        let len = range.len() * WORD;
        // SAFETY: as in `read`.
        let done = unsafe { libc::read(file.as_raw_fd(), self.on_host(range).cast(), len) };
        expect_whole("read(2)", done, len)
    }

    /// Stores the words with one `write(2)`.
    pub fn write_to(&self, range: Range<usize>, file: &File) -> Result<()> {
        let len = range.len() * WORD;
        // SAFETY: as in `read`.
        let done = unsafe { libc::write(file.as_raw_fd(), self.on_host(range).cast(), len) };
        expect_whole("write(2)", done, len)
    }

    /// As dropping it, but reports an error.
    pub fn free(mut self) -> Result<()> {
        self.release()
    }

    fn release(&mut self) -> Result<()> {
        // SAFETY: the allocation is this buffer's, no span of it is left, and it is freed once.
        unsafe {
            match (std::mem::take(&mut self.address), self.kind) {
                (0, _) => Ok(()),
                (address, Kind::Pinned) => self.library.free_pinned(address),
                (address, _) => self.library.free(address),
            }
        }
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

fn expect_whole(call: &'static str, done: isize, len: usize) -> Result<()> {
    let done = Errno::result(done).context(call)?;
    ensure!(done as usize == len, "{call} moved {done} of {len} bytes");
    Ok(())
}
