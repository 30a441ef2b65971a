//! The checks that come before any tracing.

use anyhow::{Result, ensure};
use nix::unistd::geteuid;
use utpx_collect::probe::{self, Returns, Verbosity};
use utpx_linux::procfs;

use crate::failure;

/// A bad value of the probes' variable is a usage error, and no fault of the machine.
pub fn check_variables() -> Result<()> {
    Verbosity::from_environment().map(drop).map_err(|error| failure::usage(error.to_string()))
}

pub fn ensure_able() -> Result<()> {
    check_variables()?;
    ensure!(
        geteuid().is_root(),
        "tracing needs root; run the same command with sudo, or see --help for what does not"
    );
    ensure!(
        procfs::is_ours(),
        "/proc is missing, or is another pid namespace's; mount it with `mount -t proc proc /proc`"
    );
    Ok(())
}

/// Returns `wanted`, unless return probes could kill a process on this kernel. Without `only_pid`,
/// the probes fire in every process that maps the same library.
pub fn safe_returns(wanted: Returns, only_pid: Option<u32>) -> Returns {
    let is_dangerous =
        probe::seccomp_breaks_returns() && only_pid.is_none_or(procfs::has_seccomp_filter);
    if wanted == Returns::None || !is_dangerous {
        return wanted;
    }
    failure::note(
        "on this kernel a return probe kills a process that has a seccomp filter, so only calls are \
         counted; Linux 6.12.14 and 6.13.3 fix that",
    );
    Returns::None
}
