//! The programs and libraries that are loaded, by paths that can still be opened.

#![forbid(unsafe_code)]

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const OWN_PROGRAM: &str = "/proc/self/exe";

/// The file that is mapped at `address` comes first.
pub fn loaded(address: u64) -> Vec<PathBuf> {
    let mut files = parse(&fs::read("/proc/self/maps").unwrap_or_default(), address);
    // This link works after the program's file has been deleted or replaced.
    if let Ok(program) = fs::read_link(OWN_PROGRAM) {
        files
            .iter_mut()
            .filter(|path| **path == program)
            .for_each(|path| *path = OWN_PROGRAM.into());
    }
    files
}

fn parse(maps: &[u8], address: u64) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for line in maps.split(|byte| *byte == b'\n') {
        let fields: Vec<&[u8]> = line.splitn(6, |byte| *byte == b' ').collect();
        let [range, permissions, _, _, _, path] = fields[..] else { continue };
        let path = PathBuf::from(OsStr::from_bytes(path.trim_ascii_start()));
        let mut bounds = range
            .split(|byte| *byte == b'-')
            .map(|hex| u64::from_str_radix(&String::from_utf8_lossy(hex), 16).unwrap_or(0));
        let range = bounds.next().unwrap_or(0)..bounds.next().unwrap_or(0);
        if path.is_absolute() && range.contains(&address) {
            files.insert(0, path);
        } else if path.is_absolute() && permissions.starts_with(b"r-x") {
            files.push(path);
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_at_the_address_comes_before_the_other_code() {
        let maps = b"1000-2000 r-xp 00000000 fe:00 7       /lib/liba.so\n\
            2000-3000 rw-s 00000000 00:01 8       /dev/kfd\n\
            3000-4000 r--p 00001000 fe:00 9       /my dir/libb.so\n\
            4000-5000 r-xp 00000000 00:00 0       [vdso]\n\
            5000-6000 rw-p 00000000 00:00 0 \n";
        assert_eq!(parse(maps, 0x3008), ["/my dir/libb.so", "/lib/liba.so"].map(PathBuf::from));
    }
}
