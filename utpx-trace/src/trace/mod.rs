//! Traces a new command, a running process or the whole machine, and writes the report.

mod args;
mod child;
mod command;
mod outlet;
mod remedy;
mod running;
mod signals;
mod tracer;
mod user;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::unistd::geteuid;

pub use args::TraceArgs;
pub use user::User;

use crate::discover::procfs;
use crate::probe::{self, Returns};
use crate::{destination, failure};

/// Returns the exit status.
pub fn trace(args: &TraceArgs) -> Result<u8> {
    destination::ensure_distinct(args.output.as_deref(), args.record.as_deref())?;
    ensure_able()?;
    let user = User::behind_sudo()?;
    match (args.pid, args.command.is_empty()) {
        (Some(pid), _) => running::one(pid, args, user.as_ref()),
        (None, true) => running::all(args, user.as_ref()),
        (None, false) => command::trace(args, user.as_ref()),
    }
}

pub fn ensure_able() -> Result<()> {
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

/// `wanted`, unless return probes could kill a process. Without `only_pid`, the probes fire in every
/// process that uses the same library.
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

/// A time that may never come.
#[derive(Clone, Copy)]
struct Deadline(Option<Instant>);

impl Deadline {
    fn after(duration: Option<Duration>) -> Self {
        Self(duration.and_then(|duration| Instant::now().checked_add(duration)))
    }

    fn has_passed(self) -> bool {
        self.0.is_some_and(|deadline| Instant::now() >= deadline)
    }
}
