//! Drops every privilege but `CAP_DAC_READ_SEARCH`, for a process that parses untrusted files.

#![allow(unsafe_code)]

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};

const NOBODY: u32 = 65534;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
const CAP_DAC_READ_SEARCH: u32 = 2;

/// Mapped files do not count towards it.
const MAX_HEAP_BYTES: u64 = 2 << 30;

/// Becomes `nobody`, permanently, with a limited heap and no core dumps.
pub fn drop_all_but_reading() -> nix::Result<()> {
    // This fails if a lower limit was inherited, which then stays.
    let _ = setrlimit(Resource::RLIMIT_DATA, MAX_HEAP_BYTES, MAX_HEAP_BYTES);
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    prctl::set_no_new_privs()?;
    prctl::set_keepcaps(true)?;
    // These fail where the tracer itself may not change its user.
    let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    let _ = (setgroups(&[]), setresgid(gid, gid, gid), setresuid(uid, uid, uid));
    keep_only(1 << CAP_DAC_READ_SEARCH).or_else(|_| keep_only(0))
}

fn keep_only(capabilities: u32) -> nix::Result<()> {
    let header = [CAPABILITY_VERSION_3, 0];
    // Effective, permitted and inheritable: for the low 32 capabilities, then the high.
    let sets = [capabilities, capabilities, 0, 0, 0, 0];
    // SAFETY: both arrays have the layouts that this version of the call reads.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_ptr(), sets.as_ptr()) })
        .map(drop)
}
