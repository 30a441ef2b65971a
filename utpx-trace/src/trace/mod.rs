//! Traces a running process or a new command, and writes the report.

mod child;
mod command;
mod departed;
mod family;
mod pid;
mod session;
mod signals;
mod user;

use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::geteuid;

use crate::cli::TraceArgs;
use crate::discover::procfs;
use crate::probe::{self, Returns};
use crate::{failure, output};
use user::User;

/// Returns the exit status.
pub fn trace(args: &TraceArgs) -> Result<u8> {
    ensure!(geteuid().is_root(), "tracing needs root; run the same command with sudo");
    ensure!(
        procfs::is_ours(),
        "/proc is missing, or is another pid namespace's; mount it with `mount -t proc proc /proc`"
    );
    let user = User::behind_sudo()?;
    match args.pid {
        Some(pid) => pid::trace(pid, args, user.as_ref()).map(|()| 0),
        None => command::trace(args, user.as_ref()),
    }
}

/// Where the report goes.
enum Destination {
    Stream(Box<dyn Write>),
    /// Keeps what it holds until there is a report.
    File(File),
}

impl Destination {
    /// Opens `--output` with the rights of the user who called sudo, or else takes `stream`.
    fn open(args: &TraceArgs, user: Option<&User>, stream: impl Write + 'static) -> Result<Self> {
        let Some(path) = &args.output else { return Ok(Self::Stream(Box::new(stream))) };
        if path.as_os_str() == "-" {
            return Ok(Self::Stream(Box::new(io::stdout())));
        }
        let open = || File::options().write(true).create(true).truncate(false).open(path);
        let file = match user {
            Some(user) => user.impersonate(open)?,
            None => open(),
        };
        let file = file.map_err(|error| {
            anyhow!("cannot write to {}: {error}; choose another --output", path.display())
        })?;
        Ok(Self::File(file))
    }

    fn write(self, report: &output::Report, args: &TraceArgs) -> Result<()> {
        match self {
            Self::Stream(stream) => output::write(report, args.format, stream),
            Self::File(file) => {
                if file.metadata().is_ok_and(|metadata| metadata.is_file()) {
                    file.set_len(0).context("cannot write the report")?;
                }
                output::write(report, args.format, file)
            }
        }
    }
}

/// With no `only_pid`, the probes fire in every process that uses the same library.
fn probe_options(args: &TraceArgs, only_pid: Option<u32>) -> probe::Options {
    let returns = if args.no_returns {
        Returns::None
    } else if probe::seccomp_breaks_returns() && only_pid.is_none_or(procfs::has_seccomp_filter) {
        failure::note(
            "on this kernel a return probe kills a process that has a seccomp filter, so only \
             calls are counted; Linux 6.12.14 and 6.13.3 mend that",
        );
        Returns::None
    } else if args.launch_errors {
        Returns::All
    } else {
        Returns::ExceptLaunches
    };
    probe::Options { only_pid, returns, perf_events: args.perf_events }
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
