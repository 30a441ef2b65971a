//! Maps an untrusted file into the worker.

#![allow(unsafe_code)]

use std::fs::File;

use anyhow::{Result, ensure};
use memmap2::{Mmap, MmapOptions};

/// The mapping is shared, because the kernel inserts every tracer's uprobes into a private one.
pub fn map(file: &File, limit: u64) -> Result<Mmap> {
    let len = file.metadata()?.len();
    ensure!(len <= limit, "it is over the limit of {limit} bytes");
    ensure!(len != 0, "it is empty");
    // SAFETY: the file's owner can modify or truncate it, which gives wrong answers or SIGBUS. So
    // only the worker calls this: its one privilege is to read files, and its answers are checked.
    Ok(unsafe { MmapOptions::new().len(len as usize).map(file) }?)
}
