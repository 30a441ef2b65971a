//! `utpx-trace --pid PID`: traces one process that is already running.

use std::io;
use std::os::fd::AsFd;

use anyhow::{Context, Result, bail, ensure};
use utpx_common::api::Vendor;

use super::session::Session;
use super::signals::Interrupts;
use super::user::User;
use super::{Deadline, Destination, probe_options};
use crate::cli::TraceArgs;
use crate::discover::{Mapping, Role, procfs};
use crate::{failure, text};

pub fn trace(pid: u32, args: &TraceArgs, user: Option<&User>) -> Result<()> {
    let target = procfs::Handle::open(pid);
    let Some(target) = target.filter(procfs::Handle::is_running) else {
        bail!("no process has pid {pid}; find the right one with `ps` or `pgrep`");
    };
    if let Some(process) = procfs::process_of(pid).filter(|&process| process != pid) {
        bail!("{pid} is a thread of process {process}; use --pid {process}");
    }
    let command = text::command_line(&procfs::command(pid));
    let mappings = gpu_mappings(pid)?;
    let destination = Destination::open(args, user, io::stdout())?;

    let interrupts = Interrupts::catch()?;
    let mut session = Session::new(pid, probe_options(args, Some(pid)))?;
    session.join(pid, &mappings)?;
    failure::note(&format!("tracing pid {pid}; Ctrl-C prints the report"));

    let time_limit = Deadline::after(args.duration);
    while interrupts.take()?.is_none() && !time_limit.has_passed() {
        session.step(interrupts.as_fd())?;
        if !target.is_running() {
            session.retire(pid)?;
            break;
        }
    }
    let (report, _probes) = session.finish(&command)?;
    destination.write(&report, args)
}

/// The target's mappings of interest, of which at least one is a GPU library.
fn gpu_mappings(pid: u32) -> Result<Vec<Mapping>> {
    let mappings =
        procfs::mappings(pid).with_context(|| format!("cannot read the maps of pid {pid}"))?;
    ensure!(
        mappings.iter().any(|mapping| matches!(mapping.role, Role::Gpu(_))),
        "pid {pid} ({}) has not loaded {}; give the pid of the process that uses the GPU, or \
         start it with `sudo utpx-trace -- CMD`",
        text::plain(&procfs::name(pid)),
        Vendor::ALL.iter().map(|vendor| vendor.library()).collect::<Vec<_>>().join(" or "),
    );
    Ok(mappings)
}
