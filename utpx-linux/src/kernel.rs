//! The running kernel's version: major, minor and patch.

pub fn version() -> [u32; 3] {
    let system = nix::sys::utsname::uname();
    system.map_or([0; 3], |system| parse(&system.release().to_string_lossy()))
}

/// Parses a release as `uname -r` prints it. A missing number is zero.
pub fn parse(release: &str) -> [u32; 3] {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
    std::array::from_fn(|_| numbers.next().unwrap_or(0))
}
