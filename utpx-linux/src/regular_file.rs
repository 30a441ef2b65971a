//! Opens a path that may name anything, and may be any user's.

use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use crate::procfs::descriptor_path;

/// A descriptor that names a regular file, and cannot be read.
pub fn locate(path: &Path) -> io::Result<(File, Metadata)> {
    let handle = handle(path)?;
    let metadata = handle.metadata()?;
    check_mode(metadata.mode())?;
    Ok((handle, metadata))
}

/// `O_PATH` passes no gate, blocks on no pipe and wakes no device put in the file's place.
pub fn handle(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)
}

pub fn check_mode(mode: u32) -> io::Result<()> {
    let is_regular = mode & libc::S_IFMT == libc::S_IFREG;
    if is_regular { Ok(()) } else { Err(io::Error::other("not a regular file")) }
}

pub fn open(path: &Path) -> io::Result<File> {
    let (handle, _) = locate(path)?;
    File::open(descriptor_path(&handle))
}

/// All of a file, unless it has more than `limit` bytes.
pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::other(format!("it is over the limit of {limit} bytes"));
    let file = open(path)?;
    let stated = file.metadata()?.len();
    if stated > limit {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(stated as usize)?;
    // The stated size means nothing under `/proc` and `/sys`.
    let len = file.take(limit + 1).read_to_end(&mut bytes)?;
    if len as u64 > limit { Err(too_large()) } else { Ok(bytes) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_holds_whether_or_not_a_file_states_its_size() {
        for path in ["/bin/sh", "/proc/self/status"].map(Path::new) {
            assert!(read(path, 16 << 20).unwrap().len() > 10);
            assert_eq!(read(path, 10).unwrap_err().to_string(), "it is over the limit of 10 bytes");
        }
    }
}
