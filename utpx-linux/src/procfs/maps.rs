//! A process's memory mappings, with their paths byte for byte.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{live_thread, path};

/// A line of a process's `maps`.
#[derive(Debug, PartialEq, Eq)]
pub struct Region {
    pub range: Range<u64>,
    pub executable: bool,
    /// Where in the file the region starts.
    pub offset: u64,
    /// Zero when there is no file.
    pub inode: u64,
    pub path: PathBuf,
}

/// Strips the suffix that the kernel adds to the path of an unlinked file.
pub fn without_deleted(path: &Path) -> &Path {
    let bytes = path.as_os_str().as_bytes();
    Path::new(OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)))
}

/// The process's mappings, in address order.
pub fn regions(pid: u32) -> io::Result<Vec<Region>> {
    Ok(fs::read(path(live_thread(pid), "maps"))?
        .split(|&byte| byte == b'\n')
        .filter_map(region)
        .collect())
}

/// The magic link to the file mapped at exactly `range`. It vanishes with the mapping.
pub fn mapped_file(pid: u32, range: &Range<u64>) -> PathBuf {
    path(pid, &format!("map_files/{:x}-{:x}", range.start, range.end))
}

fn region(line: &[u8]) -> Option<Region> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = |skip| str::from_utf8(fields.nth(skip)?).ok();
    let (range, access, offset, inode) = (text(0)?, text(0)?, text(0)?, text(1)?);
    let (start, end) = range.split_once('-')?;
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    Some(Region {
        range: hex(start)?..hex(end)?,
        executable: access.contains('x'),
        offset: hex(offset)?,
        inode: inode.parse().ok()?,
        path: OsStr::from_bytes(fields.next()?.trim_ascii_start()).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deleted_library_under_a_path_with_spaces_is_found() {
        let line = b"7f00-7f80 r-xp 0001 fe:00 42      /my env/libcuda.so.580.1 (deleted)";
        let path = "/my env/libcuda.so.580.1 (deleted)".into();
        let expected =
            Region { range: 0x7f00..0x7f80, executable: true, offset: 1, inode: 42, path };
        assert_eq!(region(line), Some(expected));
    }

    #[test]
    fn a_path_that_is_not_utf8_is_kept_exactly() {
        let region = region(b"7f00-7f80 r--p 0000 fe:00 42 /\xff/libcuda.so.1").unwrap();
        assert_eq!(region.path.as_os_str().as_bytes(), b"/\xff/libcuda.so.1");
        assert!(!region.executable);
    }
}
