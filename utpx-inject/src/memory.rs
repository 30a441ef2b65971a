//! A target's memory. Its contents are the target's to choose, so every read is bounded.

use std::fs::{File, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use utpx_linux::procfs;

use crate::error::{Error, Result, failed, forbidden};

pub const PAGE: u64 = 4096;
const MAX_READ: u64 = 32 << 20;

/// Stays with one program: after an `exec`, every access fails.
pub struct Memory(File);

impl Memory {
    pub fn open(tid: u32) -> Result<Self> {
        match OpenOptions::new().read(true).write(true).open(procfs::path(tid, "mem")) {
            Ok(file) => Ok(Self(file)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(forbidden()),
            Err(_) => Err(Error::Gone),
        }
    }

    pub fn bytes(&self, at: u64, len: u64) -> Option<Vec<u8>> {
        let mut bytes = (len <= MAX_READ).then(|| vec![0; len as usize])?;
        self.0.read_exact_at(&mut bytes, at).ok().map(|()| bytes)
    }

    pub fn words(&self, at: u64, count: u64) -> Option<Vec<u64>> {
        Some(words(&self.bytes(at, count.checked_mul(8)?)?))
    }

    pub fn word(&self, at: u64) -> Option<u64> {
        Some(self.words(at, 1)?[0])
    }

    pub fn int(&self, at: u64) -> Option<u32> {
        Some(u32::from_le_bytes(*self.bytes(at, 4)?.first_chunk()?))
    }

    /// A C string of at most about `limit` bytes.
    pub fn string(&self, at: u64, limit: usize) -> Option<Vec<u8>> {
        self.terminated(at, 1, limit)
    }

    /// An array of at most about `limit` pointers that ends with a null one.
    pub fn pointers(&self, at: u64, limit: usize) -> Option<Vec<u64>> {
        Some(words(&self.terminated(at, 8, 8 * limit)?))
    }

    fn terminated(&self, at: u64, width: usize, limit: usize) -> Option<Vec<u8>> {
        let (mut bytes, mut len) = (Vec::new(), 0);
        while len <= limit {
            let next = at.checked_add(bytes.len() as u64)?;
            bytes.extend(self.bytes(next, (PAGE - next % PAGE).min(1024))?);
            while let Some(element) = bytes.get(len..len + width) {
                if element.iter().all(|byte| *byte == 0) {
                    bytes.truncate(len);
                    return Some(bytes);
                }
                len += width;
            }
        }
        None
    }

    /// Works on code too.
    pub fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        self.0.write_all_at(bytes, at).map_err(|error| {
            failed!("cannot write to its memory at {at:#x}: {error}; inject again")
        })
    }
}

pub fn words(bytes: &[u8]) -> Vec<u64> {
    bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

pub fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn position(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    bytes.windows(wanted.len()).position(|window| window[0] == wanted[0] && window == wanted)
}
