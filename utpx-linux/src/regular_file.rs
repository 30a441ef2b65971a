//! Opens an untrusted path, which may name a FIFO or a device instead of a regular file.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::procfs::descriptor_path;

/// An `O_PATH` descriptor for a regular file.
pub fn locate(path: &Path) -> io::Result<(File, Metadata)> {
    let handle = handle(path)?;
    let metadata = handle.metadata()?;
    check_mode(metadata.mode())?;
    Ok((handle, metadata))
}

/// `O_PATH` raises no fanotify event, does not block on a FIFO, and does not open a device.
pub(crate) fn handle(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)
}

pub(crate) fn check_mode(mode: u32) -> io::Result<()> {
    let is_regular = mode & libc::S_IFMT == libc::S_IFREG;
    if is_regular { Ok(()) } else { Err(io::Error::other("not a regular file")) }
}

pub fn open(path: &Path) -> io::Result<File> {
    let (handle, _) = locate(path)?;
    File::open(descriptor_path(&handle))
}

/// Reads the whole file. Fails if it has more than `limit` bytes.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::other(format!("it is over the limit of {limit} bytes"));
    let file = open(path)?;
    let reported = file.metadata()?.len();
    if reported > limit {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(reported as usize)?;
    // The reported size means nothing under `/proc` and `/sys`.
    let len = file.take(limit + 1).read_to_end(&mut bytes)?;
    if len as u64 > limit { Err(too_large()) } else { Ok(bytes) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_holds_whether_or_not_a_file_reports_its_size() {
        for path in ["/bin/sh", "/proc/self/status"].map(Path::new) {
            assert!(read(path, 16 << 20).unwrap().len() > 10);
            assert_eq!(read(path, 10).unwrap_err().to_string(), "it is over the limit of 10 bytes");
        }
    }
}
