//! Traces a new command, a running process or the whole machine, and writes the report.

mod args;
mod child;
mod command;
mod outlet;
mod remedy;
mod running;
mod signals;
mod tracer;

use std::time::{Duration, Instant};

use anyhow::Result;
pub use args::TraceArgs;

use crate::user::User;
use crate::{destination, preflight};

/// Returns the exit status.
pub fn trace(args: &TraceArgs) -> Result<u8> {
    destination::ensure_distinct(args.output.as_deref(), args.record.as_deref())?;
    preflight::ensure_able()?;
    let user = User::behind_sudo()?;
    match (args.pid, args.command.is_empty()) {
        (Some(pid), _) => running::one(pid, args, user.as_ref()),
        (None, true) => running::all(args, user.as_ref()),
        (None, false) => command::trace(args, user.as_ref()),
    }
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
